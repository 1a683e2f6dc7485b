//! Two Services that claim one address, port and protocol.
//!
//! These are not rows of the table, because kube-proxy promises nothing here.

use lb_tests::Lab;

use crate::call::{cluster_ip, virtual_ip};
use crate::world::World;

lb_tests::tests![a_contested_address_has_one_stable_owner];

fn a_contested_address_has_one_stable_owner() {
    let w = World::start(Lab::builder());
    one_claimant_wins_until_it_goes(&w);
    a_cluster_ip_beats_an_older_external_ip(&w);
}

fn one_claimant_wins_until_it_goes(w: &World) {
    let contested = w.here().virtual_ips();
    let call = w.call(w.outside(), virtual_ip(contested));
    let mut claimants =
        [&w.local, &w.remote].map(|pod| (w.service("claimant").external_ips(contested), pod));
    for (service, pod) in &claimants {
        w.publish(service, [*pod]);
    }

    let first_answer = call.open().remove(0).server;
    claimants.sort_by_key(|(_, pod)| pod.name() != first_answer);
    let [(winner, winners_pod), (loser, losers_pod)] = claimants;
    call.reaches(&[winners_pod]);
    w.call(w.there(), virtual_ip(contested))
        .reaches(&[winners_pod]);
    w.call(&w.client, cluster_ip(&loser)).reaches(&[losers_pod]);
    let log = w.here().proxy().log();
    let warned = log
        .lines()
        .any(|line| line.contains("WARN") && line.contains(loser.name()));
    assert!(warned, "no warning names {}", loser.name());

    w.here().proxy().kill();
    w.here().proxy().start();
    w.publish(&loser, [losers_pod, &w.far]);
    call.reaches(&[winners_pod]);

    w.lab.delete(&winner);
    w.settle();
    call.reaches(&[losers_pod, &w.far]);
}

fn a_cluster_ip_beats_an_older_external_ip(w: &World) {
    let (squatter, owner) = (w.service("a-squatter"), w.service("the-owner"));
    w.publish(&squatter.external_ips(owner.cluster_ips()), [&w.local]);
    w.publish(&owner, [&w.remote]);
    for client in w.clients() {
        w.call(client, cluster_ip(&owner)).reaches(&[&w.remote]);
    }
}
