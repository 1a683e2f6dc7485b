//! What one allocator decides.

use super::{add, addresses, name, policy};
use crate::allocation::{
    objects::{Cluster, Family, Obstacle, Reservations},
    plan::{MAX_RESERVATIONS, Policy, plan},
};

const POOL: &str = "192.0.2.1-192.0.2.3,2001:db8::/64";

/// Carries out plans until nothing is left to write, and returns the obstacles by Service.
fn settle(policy: &Policy, cluster: &mut Cluster) -> Vec<(String, Obstacle)> {
    for _ in 0..5 {
        let plan = plan(policy, cluster, &Reservations::new());
        if plan.writes.is_empty() {
            let obstacles = plan.obstacles.into_iter();
            return Vec::from_iter(obstacles.map(|(name, it)| (name.parts().1.to_owned(), it)));
        }
        for (name, reservation) in plan.writes {
            cluster.services.get_mut(&name).unwrap().ingress = reservation.addresses;
        }
    }
    panic!("the plans do not end");
}

#[track_caller]
fn expect(cluster: &Cluster, statuses: &[(&str, &str)]) {
    for (service, status) in statuses {
        let ingress = &cluster.services[&name(service)].ingress;
        assert_eq!(*ingress, addresses(status), "{service}");
    }
}

#[test]
fn a_service_gets_an_address_of_each_of_its_families_and_follows_their_changes() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "both").families = vec![Family::V6, Family::V4];
    add(&mut cluster, "one");
    assert_eq!(settle(&policy(POOL), &mut cluster), []);
    expect(
        &cluster,
        &[("both", "2001:db8::1 192.0.2.1"), ("one", "192.0.2.2")],
    );

    add(&mut cluster, "both").families.pop();
    add(&mut cluster, "one").families.push(Family::V6);
    assert_eq!(settle(&policy(POOL), &mut cluster), []);
    expect(
        &cluster,
        &[("both", "2001:db8::1"), ("one", "192.0.2.2 2001:db8::2")],
    );
}

#[test]
fn a_family_without_a_pool_does_not_hold_up_the_other() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "both").families.push(Family::V6);
    let obstacles = settle(&policy("192.0.2.1"), &mut cluster);
    assert_eq!(obstacles, [("both".into(), Obstacle::NoPool(Family::V6))]);
    expect(&cluster, &[("both", "192.0.2.1")]);
}

#[test]
fn a_request_goes_before_an_older_service_that_takes_any_address() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "any");
    add(&mut cluster, "spec").requested_in_spec = "192.0.2.1".into();
    let both = add(&mut cluster, "both");
    both.families.push(Family::V6);
    both.requested_in_annotation = "2001:db8::99, 192.0.2.2".into();
    both.requested_in_spec = "192.0.2.2".into();
    assert_eq!(settle(&policy(POOL), &mut cluster), []);
    expect(
        &cluster,
        &[
            ("any", "192.0.2.3"),
            ("spec", "192.0.2.1"),
            ("both", "192.0.2.2 2001:db8::99"),
        ],
    );
}

#[test]
fn a_service_stays_where_it_is_until_its_request_can_be_met() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "holder");
    add(&mut cluster, "mover");
    settle(&policy(POOL), &mut cluster);
    add(&mut cluster, "mover").requested_in_spec = "192.0.2.1".into();
    let in_use = Obstacle::InUse(addresses("192.0.2.1")[0]);
    assert_eq!(
        settle(&policy(POOL), &mut cluster),
        [("mover".into(), in_use)]
    );
    expect(&cluster, &[("holder", "192.0.2.1"), ("mover", "192.0.2.2")]);

    add(&mut cluster, "holder").requested_in_spec = "192.0.2.3".into();
    assert_eq!(settle(&policy(POOL), &mut cluster), []);
    expect(&cluster, &[("holder", "192.0.2.3"), ("mover", "192.0.2.1")]);
}

#[test]
fn an_impossible_request_gets_no_other_address_and_stops_no_other_service() {
    for (request, cause) in [
        ("192.0.2.9", "192.0.2.9 is not in the pool"),
        ("web\n1", r#""web\n1" is not an IP address"#),
        ("2001:db8::1", "lacks IPv6"),
        ("192.0.2.1,192.0.2.2", "gets one IPv4 address"),
    ] {
        let mut cluster = Cluster::default();
        add(&mut cluster, "bad").requested_in_annotation = request.into();
        add(&mut cluster, "good");
        let obstacles = settle(&policy(POOL), &mut cluster);
        assert!(
            matches!(&obstacles[..], [(name, it)] if name == "bad" && it.to_string().contains(cause)),
            "{obstacles:?}"
        );
        expect(&cluster, &[("bad", ""), ("good", "192.0.2.1")]);
    }
}

#[test]
fn an_address_that_anything_else_uses_is_not_given() {
    let mut cluster = Cluster::default();
    cluster.nodes.insert("node".into(), addresses("192.0.2.1"));
    let other = add(&mut cluster, "other");
    other.class = Some("example.com/other".into());
    other.cluster_ips = addresses("192.0.2.2");
    other.external_ips = addresses("192.0.2.3");
    other.ingress = addresses("192.0.2.4");
    let leaving = add(&mut cluster, "leaving");
    (leaving.is_terminating, leaving.ingress) = (true, addresses("192.0.2.5"));
    add(&mut cluster, "any");
    add(&mut cluster, "greedy").requested_in_spec = "192.0.2.3".into();
    let own = add(&mut cluster, "own");
    (own.external_ips, own.requested_in_spec) = (addresses("192.0.2.6"), "192.0.2.6".into());
    settle(&policy("192.0.2.0/24"), &mut cluster);
    expect(
        &cluster,
        &[("any", "192.0.2.7"), ("greedy", ""), ("own", "192.0.2.6")],
    );
}

#[test]
fn the_oldest_waiting_service_gets_an_address_that_comes_free() {
    let (policy, mut cluster) = (policy("192.0.2.1"), Cluster::default());
    for service in ["c", "b", "a"] {
        add(&mut cluster, service);
    }
    let waiting = |name: &str| (name.to_owned(), Obstacle::Exhausted(Family::V4));
    assert_eq!(settle(&policy, &mut cluster), [waiting("b"), waiting("a")]);
    add(&mut cluster, "c").is_load_balancer = false;
    assert_eq!(settle(&policy, &mut cluster), [waiting("a")]);
    cluster.services.remove(&name("b"));
    assert_eq!(settle(&policy, &mut cluster), []);
    expect(&cluster, &[("a", "192.0.2.1")]);
}

#[test]
fn only_services_of_the_allocators_class_are_served() {
    for (class, served) in [(None, "plain"), (Some("ours"), "ours")] {
        let mut cluster = Cluster::default();
        add(&mut cluster, "plain");
        add(&mut cluster, "ours").class = Some("ours".into());
        add(&mut cluster, "theirs").class = Some("theirs".into());
        add(&mut cluster, "cloud").has_foreign_ingress = true;
        add(&mut cluster, "leaving").is_terminating = true;
        add(&mut cluster, "inner").is_load_balancer = false;
        let policy = Policy {
            class: class.map(str::to_owned),
            ..policy(POOL)
        };
        let writes = plan(&policy, &cluster, &Reservations::new()).writes;
        assert_eq!(
            Vec::from_iter(writes.into_iter().map(|it| it.0)),
            [name(served)]
        );
    }
}

#[test]
fn a_change_of_the_pool_moves_no_service() {
    let mut cluster = Cluster::default();
    add(&mut cluster, "any");
    add(&mut cluster, "asked").requested_in_spec = "192.0.2.3".into();
    settle(&policy(POOL), &mut cluster);
    assert_eq!(settle(&policy("198.51.100.0/24"), &mut cluster), []);
    expect(&cluster, &[("any", "192.0.2.1"), ("asked", "192.0.2.3")]);
}

#[test]
fn of_two_services_with_one_address_the_older_keeps_it() {
    let mut cluster = Cluster::default();
    for service in ["older", "newer"] {
        add(&mut cluster, service).ingress = addresses("192.0.2.2");
    }
    settle(&policy(POOL), &mut cluster);
    expect(&cluster, &[("older", "192.0.2.2"), ("newer", "192.0.2.1")]);
}

#[test]
fn the_reservations_of_a_crowd_fit_into_a_lease() {
    let (policy, mut cluster) = (
        policy("100.100.100.100-100.100.200.0,fd00:1111:1111:1111:1111:1111:1111:1000/116"),
        Cluster::default(),
    );
    let mut template = add(&mut Cluster::default(), "template").clone();
    template.families.push(Family::V6);
    template.version = u64::MAX.to_string();
    for index in 0..2 * MAX_RESERVATIONS {
        let longest = format!("{index:063}");
        let name = crate::model::Name::new(&longest, &longest);
        cluster.services.insert(name, template.clone());
    }
    let reservations = plan(&policy, &cluster, &Reservations::new()).reservations;
    assert!(serde_json::to_string(&reservations).unwrap().len() < 250 << 10);
    assert_eq!(settle(&policy, &mut cluster), []);
    assert!(cluster.services.values().all(|it| it.ingress.len() == 2));
}
