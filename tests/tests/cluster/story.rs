//! The master loses power, and the apiserver with it.

use lb_tests::story::{Moment, RECOVERY, Record, Story};
use lb_tests::{Family, Lab, Proxy, SETTLE, Xdp, eventually};

const XDP_PACKETS: &str = r#"holdfast_packets_total{path="xdp"}"#;
const TC_DIRECT_PACKETS: &str = r#"holdfast_packets_total{path="tc_direct"}"#;
/// SYN, SYN-ACK, ACK, question and answer.
const PACKETS_PER_REQUEST: usize = 5;

#[test]
fn kube_proxy_keeps_sending_to_the_dead_master() {
    let story = Story::stage(Lab::builder().proxy(Proxy::Nftables));
    let record = story.play(|_| {});

    assert!(!record.recovered());
    for (client, timeline) in &record.clients {
        let late = timeline.during(record.cut + RECOVERY..record.restored);
        let (failed, all) = (late.failures().len(), late.attempts().len());
        assert!(
            failed > all / 5 && failed < all,
            "{client}: {failed} of {all} failed"
        );
    }
}

#[test]
fn holdfast_recovers_in_tc() {
    let story = Story::stage(Lab::builder());
    let record = play_and_expect_recovery(&story);

    let node = story.clients_node();
    assert!(node.metric(TC_DIRECT_PACKETS) >= node_port_packets(&record));
    assert_eq!(node.metric(XDP_PACKETS), 0.0);
}

#[test]
fn holdfast_recovers_in_xdp() {
    let story = Story::stage(Lab::builder().xdp(Xdp::Native).offload(false));
    let record = play_and_expect_recovery(&story);

    assert!(story.clients_node().metric(XDP_PACKETS) >= node_port_packets(&record));
}

fn play_and_expect_recovery(story: &Story) -> Record {
    let agent = story.clients_node().agent();
    let is_programmed = |family| {
        let backends = agent.programmed_backends(story.web.cluster_ip(family, 80));
        assert!(
            !backends.is_empty(),
            "the worker's backend is never evicted"
        );
        backends.contains(&story.web_on_master.port(family, 8080))
    };
    let record = story.play(|moment| {
        for family in Family::BOTH {
            match moment {
                Moment::BeforeOutage => assert!(is_programmed(family)),
                Moment::EndOfOutage => assert!(!is_programmed(family), "{family:?} is still there"),
                Moment::MasterIsBack => {
                    eventually("the backend is in the map again", SETTLE, || {
                        is_programmed(family)
                    });
                }
            }
        }
    });

    assert!(
        record.recovered(),
        "a request failed after {:?}",
        record.last_failure()
    );
    assert!(story.clients_node().metric("holdfast_evictions_total") > 0.0);
    record
}

/// The fewest packets that the answered NodePort requests can have taken.
fn node_port_packets(record: &Record) -> f64 {
    let (_, timeline) = record
        .clients
        .iter()
        .find(|(name, _)| *name == "NodePort")
        .unwrap();
    let answered = timeline.attempts().len() - timeline.failures().len();
    (answered * PACKETS_PER_REQUEST) as f64
}
