//! Single faults, and how soon and how quietly each is dealt with.

use std::{collections::BTreeSet, net::IpAddr, time::Duration};

use super::{
    best,
    world::{FOREIGN_MAC, Sent, World, address, mac, name},
};
use crate::view::Holding;

const ADDRESSES: usize = 40;
const SECOND: Duration = Duration::from_secs(1);
/// A side of the segment on which no other node is.
const ALONE: u8 = 9;

fn all() -> impl Iterator<Item = IpAddr> {
    (0..ADDRESSES).map(address)
}

/// Whether each address is held by the best of `nodes`, and by no other of them.
fn is_shared_by(world: &World, nodes: &[usize]) -> bool {
    all().all(|address| {
        let holders = world.holders(address).into_iter();
        (holders.filter(|holder| nodes.contains(holder))).eq(best(nodes.iter().copied(), address))
    })
}

fn has_one_holder_each(world: &World) -> bool {
    all().all(|address| world.holders(address).len() == 1)
}

fn state(world: &World, node: usize, address: IpAddr) -> (Holding, Option<String>) {
    let election = &world.nodes[node].agent.as_ref().unwrap().election;
    let mut addresses = election.report(world.now).addresses.into_iter();
    let found = addresses.find(|it| it.address == address).unwrap();
    (found.state, found.holder)
}

#[test]
fn a_node_that_dies_or_joins_moves_only_its_share() {
    let mut world = World::settled(4, ADDRESSES);
    assert!(is_shared_by(&world, &[0, 1, 2, 3]));
    assert_eq!(world.takeovers, ADDRESSES);
    assert!(world.nodes.iter().all(|node| node.held.len() >= 4));
    let share = world.nodes[0].held.len();

    world.power_off(0);
    let outage = world.run_until(|world| is_shared_by(world, &[1, 2, 3]));
    assert!(outage <= Duration::from_millis(220), "{outage:?}");
    world.run(5 * SECOND);
    assert_eq!(world.takeovers, ADDRESSES + share);

    world.start_agent(0);
    world.run_until(|world| {
        assert!(all().all(|address| !world.holders(address).is_empty()));
        is_shared_by(world, &[0, 1, 2, 3])
    });
    world.run(5 * SECOND);
    assert_eq!(world.takeovers, ADDRESSES + 2 * share);
}

#[test]
fn the_second_standby_takes_over_when_the_first_dies_with_the_holder() {
    let mut world = World::settled(4, ADDRESSES);
    world.power_off(0);
    world.power_off(1);
    let outage = world.run_until(|world| is_shared_by(world, &[2, 3]));
    assert!(outage < Duration::from_millis(500), "{outage:?}");
}

#[test]
fn ten_minutes_of_loss_with_one_agent_starved_and_one_dead_move_nothing() {
    let mut world = World::settled(5, ADDRESSES);
    world.loss = 0.02;
    world.kill_agent(0);
    for _ in 0..1500 {
        world.nodes[1].stalled_until = world.now + Duration::from_millis(400);
        world.run(Duration::from_millis(400));
    }
    assert_eq!(world.takeovers, ADDRESSES);
    assert!(is_shared_by(&world, &[0, 1, 2, 3, 4]));
}

#[test]
fn a_split_heals_within_half_a_second() {
    for split in [SECOND / 2, 2 * SECOND, 30 * SECOND] {
        let mut world = World::settled(4, ADDRESSES);
        world.nodes[0].side = ALONE;
        world.run(split);
        assert!(is_shared_by(&world, &[1, 2, 3]));
        world.nodes[0].side = 0;
        let healing = world.run_until(has_one_holder_each);
        assert!(healing <= SECOND / 2, "{healing:?} after {split:?}");
        world.run(SECOND);
        assert!(is_shared_by(&world, &[0, 1, 2, 3]));
        for address in all() {
            assert_eq!(world.holders(address), [world.router[&address]]);
        }
    }
}

#[test]
fn a_node_that_was_cut_off_never_draws_the_router_to_what_it_took_meanwhile() {
    let mut world = World::settled(4, ADDRESSES);
    let own = world.nodes[3].held.clone();
    world.nodes[3].side = ALONE;
    world.run(10 * SECOND);
    assert_eq!(world.nodes[3].held.len(), ADDRESSES);
    world.nodes[3].side = 0;
    let end = world.now + 3 * SECOND;
    world.run_until(|world| {
        assert!(all().all(|address| world.router[&address] != 3 || own.contains(&address)));
        world.now >= end
    });
    assert_eq!(world.nodes[3].held, own);
}

#[test]
fn a_holder_that_returns_without_its_agent_yields() {
    let mut world = World::settled(3, ADDRESSES);
    world.kill_agent(0);
    world.nodes[0].side = ALONE;
    world.run(10 * SECOND);
    assert!(!world.nodes[0].held.is_empty());
    world.nodes[0].side = 0;
    let healing = world.run_until(|world| world.nodes[0].held.is_empty());
    assert!(healing <= SECOND / 2, "{healing:?}");
    assert!(is_shared_by(&world, &[1, 2]));
}

#[test]
fn an_agent_stands_by_for_a_holder_whose_agent_it_has_never_heard() {
    let mut world = World::settled(2, ADDRESSES);
    world.kill_agent(0);
    world.start_agent(1);
    world.run(5 * SECOND);
    assert_eq!(world.takeovers, ADDRESSES);
    world.power_off(0);
    let outage = world.run_until(|world| is_shared_by(world, &[1]));
    assert!(outage <= Duration::from_millis(220), "{outage:?}");
}

#[test]
fn a_new_address_passes_over_a_node_whose_agent_has_just_died() {
    let mut world = World::settled(3, 0);
    world.kill_agent(0);
    for node in 0..3 {
        world.nodes[node].wanted = World::new(1, ADDRESSES, 0).nodes.remove(0).wanted;
        world.refresh(node);
    }
    let wait = world.run_until(|world| is_shared_by(world, &[1, 2]));
    assert!(wait <= SECOND / 2, "{wait:?}");
}

#[test]
fn a_planned_stop_leaves_no_gap_and_the_last_node_keeps_answering() {
    let mut world = World::settled(3, ADDRESSES);
    for node in 0..3 {
        world.stop_agent(node);
        let wait = world.run_until(|world| {
            assert!(all().all(|address| !world.holders(address).is_empty()));
            world.nodes[node].agent.is_none()
        });
        assert!(wait <= Duration::from_millis(100), "{wait:?}");
        world.run(SECOND);
    }
    assert!(all().all(|address| world.holders(address) == [2]));
}

#[test]
fn an_address_follows_the_usable_backends_of_a_local_service() {
    let mut world = World::settled(3, 1);
    let first = world.holders(address(0))[0];
    let others = BTreeSet::from_iter((0..3).filter(|node| *node != first));
    let second = best(others.iter().copied(), address(0)).unwrap();
    let set = |world: &mut World, hosts: &BTreeSet<usize>, evicted: &[usize]| {
        for node in 0..3 {
            let demand = world.nodes[node].wanted.addresses.get_mut(&address(0));
            let demand = demand.unwrap();
            demand.hosts = Some(hosts.iter().copied().map(name).collect());
            demand.is_evicted = evicted.contains(&node);
            world.refresh(node);
        }
    };
    let has_passed = |world: &World, from| {
        assert!(!world.holders(address(0)).is_empty());
        !world.holders(address(0)).contains(&from)
    };
    set(&mut world, &others, &[]);
    assert!(world.run_until(|world| has_passed(world, first)) < SECOND / 10);
    assert_eq!(world.holders(address(0)), [second]);
    set(&mut world, &others, &[second]);
    assert!(world.run_until(|world| has_passed(world, second)) < SECOND / 10);
    set(&mut world, &BTreeSet::new(), &[]);
    world.run_until(|world| world.holders(address(0)).is_empty());
}

#[test]
fn neither_a_foreign_hosts_address_nor_a_nodes_own_is_claimed() {
    let (foreign, own) = (address(0), address(1));
    let mut world = World::new(3, 2, 1);
    world.foreign.insert(foreign);
    world.nodes[2].host.addresses.insert(own);
    (0..3).for_each(|node| world.start_agent(node));
    world.run(5 * SECOND);
    // Its address stays its own when nothing answers for it.
    world.power_off(2);
    world.loss = 0.02;
    world.run(60 * SECOND);
    assert_eq!(world.takeovers, 0);
    let stranger = Some(FOREIGN_MAC.to_string());
    assert_eq!(state(&world, 0, foreign), (Holding::Foreign, stranger));
    assert_eq!(state(&world, 0, own), (Holding::Refused, None));

    world.foreign.clear();
    let wait = world.run_until(|world| !world.holders(foreign).is_empty());
    assert!(wait >= 4 * SECOND, "{wait:?}");
}

#[test]
fn another_announcer_on_a_node_is_a_foreign_host() {
    let world_with_speaker = || {
        let mut world = World::new(2, ADDRESSES, 1);
        world.foreign_mac = mac(1);
        world.nodes[1].wanted.is_excluded = true;
        (0..2).for_each(|node| world.start_agent(node));
        world
    };
    let mut world = world_with_speaker();
    world.foreign.insert(address(0));
    world.run(10 * SECOND);
    assert_eq!(state(&world, 0, address(0)).0, Holding::Foreign);
    world.foreign.clear();
    world.run_until(has_one_holder_each);

    // If it begins to answer later, the holder does not answer each answer with a claim.
    let mut world = world_with_speaker();
    world.run(5 * SECOND);
    world.foreign.extend(all());
    world.run(60 * SECOND);
    world.sent.fill(Sent::default());
    world.run(10 * SECOND);
    let broadcasts = world.sent[0].broadcast;
    // Each address has twenty probes and one claim with its four repeats.
    assert!(broadcasts <= 26 * ADDRESSES, "{broadcasts}");
}

/// Frames a second from a node at rest, on average, and the nodes that it watches.
fn traffic(nodes: usize, addresses: usize) -> [f64; 3] {
    let mut world = World::settled(nodes, addresses);
    // By now the claims are being refreshed.
    world.run(28 * SECOND);
    assert_eq!(world.takeovers, addresses);
    world.sent.fill(Sent::default());
    world.run(SECOND);
    let mut sums = [0; 3];
    for (node, sent) in world.nodes.iter().zip(&world.sent) {
        let watched = node.agent.as_ref().unwrap().election.watches.len();
        assert!(sent.unicast <= 20 * watched && sent.broadcast <= 3);
        sums = [
            sums[0] + sent.unicast,
            sums[1] + sent.broadcast,
            sums[2] + watched,
        ];
    }
    let means @ [unicast, broadcast, watched] = sums.map(|sum| sum as f64 / nodes as f64);
    println!(
        "{nodes} nodes, {addresses} addresses: a node watches {watched} others, and sends {unicast} probes and {broadcast} broadcasts a second"
    );
    means
}

#[test]
fn watching_traffic_grows_with_the_nodes_watched_and_not_with_the_addresses() {
    assert_eq!(traffic(5, 100), traffic(5, 1000));
    let [unicast, _, watched] = traffic(100, 1000);
    assert!(unicast > 0.0 && watched < 20.0);
}
