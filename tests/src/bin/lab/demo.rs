//! The two stories, each told under kube-proxy and under Holdfast.

use anyhow::{Result, ensure};
use lb_tests::story::{Moment, RECOVERY, Record, Story};
use lb_tests::takeover::{Mover, Takeover};
use lb_tests::{Lab, Proxy, agent_binary};

use crate::chart;

/// Returns the Holdfast lab, and whether Holdfast recovered.
pub fn play() -> (Story, bool) {
    // A missing agent should not be found out only after the first half.
    agent_binary();
    println!("Three nodes. A web Service and a DNS Service (CoreDNS) each have one backend on the");
    println!(
        "master and one on worker-1. A pod on worker-2 calls both, and a client outside calls"
    );
    println!("that node's NodePort. Then the master loses power, and the apiserver with it.\n");

    let kube_proxy = tell("kube-proxy", Proxy::Nftables).1;
    let (story, holdfast) = tell("Holdfast", Proxy::holdfast());
    println!(
        "\n{}",
        chart::side_by_side([
            ("kube-proxy (nftables)", &kube_proxy),
            ("Holdfast", &holdfast)
        ])
    );
    (story, holdfast.recovered())
}

fn tell(name: &str, proxy: Proxy) -> (Story, Record) {
    println!("{name:>10}: starting etcd, kube-apiserver and three nodes");
    let story = Story::stage(Lab::builder().proxy(proxy));
    let record = story.play(|moment| match moment {
        Moment::BeforeOutage => println!("{name:>10}: the master loses power"),
        Moment::EndOfOutage => println!("{name:>10}: the master comes back"),
        Moment::MasterIsBack => {}
    });
    (story, record)
}

pub fn play_both() -> Result<()> {
    // A thread has one lab at a time, so the first goes before the second is made.
    let has_recovered = play().1;
    ensure!(play_takeover(), "connections broke under Holdfast");
    verdict(has_recovered)
}

/// Returns whether Holdfast kept every connection.
fn play_takeover() -> bool {
    const CONNECTIONS: usize = 100;
    println!(
        "\nA second story. Clients outside have {CONNECTIONS} connections to a load-balancer address, which"
    );
    println!(
        "one worker holds. The backends are on the other nodes. Then that worker loses power.\n"
    );
    let tell = |name: &str, proxy, mover| {
        let story = Takeover::stage(Lab::builder(), proxy, mover);
        let connections = story.open(CONNECTIONS);
        let (outage, broken) = (story.cut_power().as_secs_f64(), connections.broken());
        println!(
            "{name:>25}: new connections work after {outage:.2} s, and {broken} open ones broke"
        );
        broken
    };
    tell(
        "kube-proxy and keepalived",
        Proxy::Nftables,
        Mover::Keepalived,
    );
    tell("Holdfast", Proxy::holdfast(), Mover::Holdfast) == 0
}

pub fn verdict(recovered: bool) -> Result<()> {
    ensure!(recovered, "Holdfast did not recover within {RECOVERY:?}");
    Ok(())
}
