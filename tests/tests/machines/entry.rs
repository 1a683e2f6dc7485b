//! An announced address with direct return, over whatever uplink the last scene has left.

use lb_tests::network::NODES;
use lb_tests::{Family, Protocol, Proxy, SETTLE, eventually};

use crate::stage::{Scene, Stage, expect, scenes};

pub const SCENES: &[Scene] = scenes![announcement_and_direct_return];

fn announcement_and_direct_return(stage: &Stage) {
    let (lab, addresses) = (&stage.lab, NODES.host(100));
    let announce = format!("--announce={},{}", addresses.v4, addresses.v6);
    let mut owner = stage.there().manifest();
    owner["metadata"]["labels"]["node.kubernetes.io/exclude-from-external-load-balancers"] =
        "".into();
    lab.apply(&owner);
    lab.apply(&stage.far.clone().load_balancer(addresses));
    stage.here().proxy().stop();
    (stage.there()).start_proxy(Proxy::holdfast_with(&["--health=off", &announce]));
    stage.start_agent(&[&announce]);
    stage.there().wait_for_proxy();

    for family in Family::BOTH {
        let frontend = (addresses.of(family), 80).into();
        let dial = lab.outside().dial(Protocol::Tcp, frontend);
        eventually("the backend sees the client", SETTLE, || {
            let answer = dial.timeout(SETTLE / 100).ask();
            answer.is_ok_and(|it| it.peer.ip() == lab.outside().address(family))
        });
        expect(lab.outside(), frontend, "far");
    }
    assert!(
        stage
            .here()
            .metric(r#"holdfast_packets_total{path="tc_handed"}"#)
            > 10.0
    );

    stage.there().proxy().stop();
    stage.there().agent().cleanup();
    stage.there().start_proxy(Proxy::None);
    lab.apply(&stage.far);
}
