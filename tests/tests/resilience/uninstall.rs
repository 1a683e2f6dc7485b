//! Going back to kube-proxy.

use aya::programs::loaded_programs;
use lb_tests::{Protocol, Proxy, SETTLE, Xdp, eventually};

use crate::bad_input::assert_nothing_is_attached;
use crate::world::{World, with_apiserver};

#[test]
fn cleanup_leaves_only_what_is_not_ours_and_kube_proxy_takes_over() {
    let w = World::without_agent(with_apiserver().xdp(Xdp::Generic));
    let (node, agent) = (w.here(), w.here().agent());
    // Another's program, which passes every packet on.
    node.run("tc qdisc add dev eth0 clsact && tc filter add dev eth0 ingress bpf direct-action bytecode '1,6 0 0 4294967295'");
    let devices = || {
        node.run("tc qdisc show; tc filter show dev eth0 ingress; tc filter show dev eth0 egress; ip link; ip rule; ip -6 rule")
    };
    let before = devices();

    for attachment in ["--tc-attach=auto", "--tc-attach=clsact"] {
        w.start_agent(&[attachment]);
        w.traffic().finish();
        let programs = w.programs();
        node.proxy().stop();
        agent.cleanup();

        assert_nothing_is_attached(&w);
        assert_eq!(devices(), before, "{attachment}");
        assert!(!agent.bpffs().exists() && !agent.state_dir().exists());
        eventually("the programs are unloaded", SETTLE, || {
            loaded_programs()
                .flatten()
                .all(|program| !programs.contains_key(&program.id()))
        });
    }

    node.start_proxy(Proxy::Nftables);
    node.wait_for_proxy();
    for (host, to) in w.paths(&w.web) {
        eventually("kube-proxy serves web", SETTLE, || {
            host.ask(Protocol::Tcp, to)
        });
    }
}
