//! Overlays and encryption between the two nodes.

use lb_tests::network::{PODS, in_both};
use lb_tests::{Family, Node, Protocol, SETTLE, eventually, write_file};

use crate::stage::{POD_MTU, Scene, Stage, scenes};

pub const SCENES: &[Scene] = scenes![
    ip_in_ip,
    geneve,
    wireguard,
    ipsec_device,
    ipsec_policies,
    loss_and_reordering
];

/// Calls `work` for each node, with the other.
fn on_both(stage: &Stage, work: impl Fn(&Node, &Node)) {
    work(stage.here(), stage.there());
    work(stage.there(), stage.here());
}

fn underlay(node: &Node) -> std::net::IpAddr {
    node.address(Family::V4)
}

/// Has the switch drop the pods' packets of these families unless they are wrapped, during `work`.
fn without_bare_packets(stage: &Stage, families: &[Family], work: impl FnOnce()) {
    let rule = |&family: &Family| {
        let ip = if family == Family::V4 { "ip" } else { "ip6" };
        format!(
            "{ip} daddr {0} drop; {ip} saddr {0} drop; ",
            PODS.of(family)
        )
    };
    let rules: String = families.iter().map(rule).collect();
    let router = stage.lab.router();
    router.nft(&format!(
        "table netdev underlay {{ chain bare {{ type filter hook ingress devices = {{ master, worker-1 }} priority 0; {rules} }}; }}"
    ));
    let _undo = Undo(|| router.nft("delete table netdev underlay"));
    work();
}

/// Keeps a scene that fails from spoiling the next.
struct Undo<F: Fn()>(F);

impl<F: Fn()> Drop for Undo<F> {
    fn drop(&mut self) {
        self.0();
    }
}

/// Routes the pods' traffic through the device `overlay`, which `create` is to make on each node.
fn through(stage: &Stage, families: &[Family], create: impl Fn(&Node, &Node)) {
    on_both(stage, create);
    let _undo = Undo(|| {
        on_both(stage, |node, peer| {
            node.ip("link delete overlay");
            node.ip(&in_both(|family| {
                format!(
                    "route replace {} via {}",
                    peer.pod_subnet().of(family),
                    peer.address(family)
                )
            }));
        });
    });
    on_both(stage, |node, peer| {
        node.ip(&format!("link set overlay mtu {POD_MTU} up"));
        for &family in families {
            let [own, via] = [node, peer].map(|node| node.pod_subnet().host(1).of(family));
            let pods = peer.pod_subnet().of(family);
            node.ip(&format!(
                "address add {own} dev overlay
                 route delete {pods}
                 route add {pods} via {via} dev overlay onlink"
            ));
        }
    });
    without_bare_packets(stage, families, || stage.expect_service());
}

fn ip_in_ip(stage: &Stage) {
    through(stage, &[Family::V4], |node, peer| {
        let (local, remote) = (underlay(node), underlay(peer));
        node.ip(&format!(
            "link add overlay type ipip local {local} remote {remote}"
        ));
    });
}

fn geneve(stage: &Stage) {
    through(stage, &Family::BOTH, |node, peer| {
        node.ip(&format!(
            "link add overlay type geneve id 1 remote {}",
            underlay(peer)
        ));
    });
}

fn wireguard(stage: &Stage) {
    let key = |node: &Node| lb_tests::lab_path(format!("{}.key", node.name()));
    on_both(stage, |node, _| {
        _ = write_file(key(node), node.run("wg genkey"))
    });
    through(stage, &Family::BOTH, |node, peer| {
        let [own, peers] = [node, peer].map(|node| key(node).display().to_string());
        node.run(&format!(
            "ip link add overlay type wireguard &&
             wg set overlay listen-port 51820 private-key {own} \
                peer $(wg pubkey < {peers}) endpoint {}:51820 allowed-ips 0.0.0.0/0,::/0",
            underlay(peer)
        ));
    });
}

/// Sets up ESP between the nodes, for the traffic that the selectors name on the way out.
fn encrypt(
    node: &Node,
    peer: &Node,
    interface: &str,
    selectors: impl Fn(&Node, &Node) -> Vec<String>,
) {
    for (from, to, directions) in [(node, peer, &["out"][..]), (peer, node, &["in", "fwd"])] {
        let ends = format!("src {} dst {} proto esp", underlay(from), underlay(to));
        let key = "ab".repeat(20);
        node.ip(&format!(
            "xfrm state add {ends} spi 1000 mode tunnel flag af-unspec aead rfc4106(gcm(aes)) 0x{key} 128 {interface}"
        ));
        for selector in selectors(from, to) {
            for direction in directions {
                node.ip(&format!(
                    "xfrm policy add {selector} dir {direction} {interface} tmpl {ends} mode tunnel"
                ));
            }
        }
    }
}

fn stop_encrypting(stage: &Stage) {
    on_both(stage, |node, _| {
        node.ip("xfrm policy flush\nxfrm state flush")
    });
}

fn ipsec_device(stage: &Stage) {
    let _undo = Undo(|| stop_encrypting(stage));
    through(stage, &Family::BOTH, |node, peer| {
        node.ip("link add overlay type xfrm dev eth0 if_id 7");
        encrypt(node, peer, "if_id 7", |_, _| {
            ["0.0.0.0/0", "::/0"]
                .map(|any| format!("src {any} dst {any}"))
                .into()
        });
    });
    assert_eq!(stage.here().agent().problems(), [""; 0]);
}

/// As flannel's IPsec backend has them. Traffic from outside would bypass them, which is reported.
fn ipsec_policies(stage: &Stage) {
    let _undo = Undo(|| stop_encrypting(stage));
    on_both(stage, |node, peer| {
        encrypt(node, peer, "", |from, to| {
            let selectors = Family::BOTH.map(|family| {
                let [from, to] =
                    [from, to].map(|node| (node.address(family), node.pod_subnet().of(family)));
                [
                    format!("src {} dst {}", from.1, to.1),
                    format!("src {} dst {}", from.0, to.1),
                    format!("src {} dst {}", from.1, to.0),
                ]
            });
            selectors.concat()
        });
    });
    let agent = stage.here().agent();
    eventually("the node's sockets leave the host link", SETTLE, || {
        agent.json::<serde_json::Value>("status")["nodeSockets"]["perPacket"] == 0
    });
    without_bare_packets(stage, &Family::BOTH, || {
        stage.expect_from(&stage.client, &stage.far);
        stage.expect_from(stage.here(), &stage.far);
    });
    stage.expect_from_outside(&stage.near);
    stage.expect_problem(&["IPsec policies"]);
}

fn loss_and_reordering(stage: &Stage) {
    let (router, here) = (stage.lab.router(), stage.here());
    let on_ports = |action: &str| {
        for port in ["master", "worker-1"] {
            router.run(&format!("tc qdisc {}", action.replace("PORT", port)));
        }
    };
    on_ports("add dev PORT root netem loss 3% duplicate 1% delay 5ms reorder 25%");
    let _undo = Undo(|| on_ports("delete dev PORT root"));
    for family in Family::BOTH {
        let calls = [
            (&*stage.client, stage.far.cluster_ip(family, 80)),
            (&**here, stage.far.cluster_ip(family, 80)),
            (
                stage.lab.outside(),
                here.port(family, stage.far.node_port(80)),
            ),
        ];
        for (client, to) in calls {
            for _ in 0..5 {
                let echo = client
                    .dial(Protocol::Tcp, to)
                    .connect()
                    .and_then(|open| open.echo(40_000));
                assert_eq!(echo, Ok(()), "from {} to {to}", client.name());
            }
        }
    }
    assert!(
        !router
            .run("tc -s qdisc show dev worker-1")
            .contains("dropped 0,")
    );
}
