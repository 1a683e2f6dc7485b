//! A NetworkPolicy that stops probes, or one client, costs nobody else a healthy backend.

use std::time::Duration;

use lb_tests::{Addresses, Pod, eventually};

use self::Applied::{AfterProbing, BeforeProbing};
use self::Verdict::{Drop, Reject};
use crate::world::{
    App, EVICTIONS, HASTY, Kind, PATIENT, World, assert_served_by, filter, next, seen,
};

crate::tests![
    a_backend_evicted_while_idle_comes_back(Drop),
    a_backend_evicted_while_idle_comes_back(Reject),
    a_shielded_backend_stays_until_its_node_dies(Drop, BeforeProbing),
    a_shielded_backend_stays_until_its_node_dies(Drop, AfterProbing),
    a_shielded_backend_stays_until_its_node_dies(Reject, BeforeProbing),
    a_shielded_backend_stays_until_its_node_dies(Reject, AfterProbing),
    a_denied_client_evicts_nothing_where_probes_pass(Drop),
    a_denied_client_evicts_nothing_where_probes_pass(Reject),
    a_denied_client_evicts_nothing_where_probes_are_denied_too(Drop),
    a_denied_client_evicts_nothing_where_probes_are_denied_too(Reject),
];

const KINDS: [Kind; 3] = [Kind::Web, Kind::Dns, Kind::PlainUdp];
/// Five seconds of a load: several times what an eviction takes.
const A_WHILE: usize = 100;

#[derive(Clone, Copy)]
enum Verdict {
    Drop,
    Reject,
}

#[derive(PartialEq)]
enum Applied {
    BeforeProbing,
    AfterProbing,
}

/// The victim's node lets only the client pod call the victim.
fn admit_only_the_client(w: &World, verdict: Verdict) {
    deny(w, "!=", &w.client, verdict);
}

fn deny(w: &World, relation: &str, source: &Pod, verdict: Verdict) {
    let verdict = match verdict {
        Drop => "drop",
        Reject => "reject",
    };
    let (Addresses { v4, v6 }, source) = (w.victim.pod.addresses(), source.addresses());
    let rules = format!(
        "ct state established,related accept
         meta l4proto ipv6-icmp accept
         ip daddr {v4} ip saddr {relation} {} counter name seen {verdict}
         ip6 daddr {v6} ip6 saddr {relation} {} counter name seen {verdict}",
        source.v4, source.v6
    );
    filter(w.there(), "forward", &rules);
}

fn a_shielded_backend_stays_until_its_node_dies(verdict: Verdict, applied: Applied) {
    let w = World::with_dns();
    let expose = |kind| {
        if applied == AfterProbing {
            return w.expose(kind);
        }
        let app = w.draft(&format!("port-{}", kind as u16), kind);
        w.publish(&app, &w.both());
        app
    };
    if applied == BeforeProbing {
        admit_only_the_client(&w, verdict);
    }
    let apps = KINDS.map(expose);
    let loads = apps.each_ref().map(|app| app.load(&w.client, PATIENT));
    if applied == AfterProbing {
        apps.iter().for_each(|app| w.hear_from_victim(app));
        admit_only_the_client(&w, verdict);
    }

    for kind in KINDS {
        w.await_state(&w.victim.pod, kind, "unprobeable");
    }
    next(&loads[0], A_WHILE);
    for load in loads {
        assert_served_by(&load.stop(), &["survivor", "victim"]);
    }
    assert_eq!(w.here().metric(EVICTIONS), 0.0);

    w.here().agent().wait_for_nodes(2);
    w.there().cut();
    for app in &apps {
        w.await_programmed(app, &[&w.survivor.pod]);
    }
}

fn a_backend_evicted_while_idle_comes_back(verdict: Verdict) {
    let w = World::with_dns();
    let apps = KINDS.map(|kind| w.expose(kind));
    admit_only_the_client(&w, verdict);
    // With no traffic, nothing tells a new policy from a death.
    for app in &apps[..2] {
        w.await_programmed(app, &[&w.survivor.pod]);
    }

    eventually("the backends are back", Duration::from_secs(15), || {
        apps.iter().try_for_each(|app| w.programmed(app, &w.both()))
    });
    let evictions = w.here().metric(EVICTIONS);
    let loads = apps.each_ref().map(|app| app.load(&w.client, PATIENT));
    next(&loads[0], A_WHILE);
    for load in loads {
        assert_served_by(&load.stop(), &["survivor", "victim"]);
    }
    assert_eq!(w.here().metric(EVICTIONS), evictions);
}

fn a_denied_client_evicts_nothing_where_probes_pass(verdict: Verdict) {
    with_a_denied_client(|w, stranger| deny(w, "==", stranger, verdict));
}

fn a_denied_client_evicts_nothing_where_probes_are_denied_too(verdict: Verdict) {
    with_a_denied_client(|w, _| admit_only_the_client(w, verdict));
}

fn with_a_denied_client(apply_policy: impl FnOnce(&World, &Pod)) {
    let w = World::with_dns();
    let stranger = w.here().pod("stranger");
    let apps = KINDS.map(|kind| w.expose(kind));
    let loads = apps.each_ref().map(|app| app.load(&w.client, PATIENT));
    apps.iter().for_each(|app| w.hear_from_victim(app));

    apply_policy(&w, &stranger);
    let knock = |app: &App| {
        app.load(
            &stranger,
            if app.kind == Kind::Web {
                PATIENT
            } else {
                HASTY
            },
        )
    };
    let _denied = apps.each_ref().map(knock);
    next(&loads[0], A_WHILE);

    assert!(seen(w.there()) > 25, "the policy denied next to nothing");
    assert_eq!(w.here().metric(EVICTIONS), 0.0);
    for load in loads {
        assert_served_by(&load.stop(), &["survivor", "victim"]);
    }
}
