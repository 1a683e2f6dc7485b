//! The story, told twice.

use anyhow::{Result, ensure};
use lb_tests::story::{Moment, RECOVERY, Record, Story};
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

pub fn verdict(recovered: bool) -> Result<()> {
    ensure!(recovered, "Holdfast did not recover within {RECOVERY:?}");
    Ok(())
}
