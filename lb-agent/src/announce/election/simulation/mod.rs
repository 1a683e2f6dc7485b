//! Random histories of faults, after each of which every address must end with exactly one holder.

mod stories;
mod world;

use std::{net::IpAddr, time::Duration};

use self::world::{World, address, name};
use super::roster::rank;
use crate::announce::wanted::Demand;

const HISTORIES: u64 = 300;

fn setting(variable: &str) -> Option<u64> {
    std::env::var(variable).ok()?.parse().ok()
}

/// The best-ranked of `nodes` for an address.
fn best(nodes: impl IntoIterator<Item = usize>, address: IpAddr) -> Option<usize> {
    (nodes.into_iter()).max_by_key(|node| rank(&name(*node), address))
}

/// Does one random thing, and says what. With `may_disagree`, the nodes' views of the cluster drift
/// apart, as they do without an apiserver.
fn disturb(world: &mut World, addresses: usize, may_disagree: bool) -> String {
    let count = world.nodes.len();
    let (node, address) = (
        world.random.usize(..count),
        address(world.random.usize(..addresses)),
    );
    let what = match world.random.u8(..12) {
        0 => {
            world.power_off(node);
            "loses power"
        }
        1 => {
            world.kill_agent(node);
            "loses its agent"
        }
        2 => {
            world.stop_agent(node);
            "stops"
        }
        3..=5 => {
            world.start_agent(node);
            "starts an agent"
        }
        6 => {
            let sides = world.random.u8(1..4);
            for node in &mut world.nodes {
                node.side = world.random.u8(..sides);
            }
            "sees the segment split or heal"
        }
        7 => {
            world.loss = [0.0, 0.02, 0.3, 0.9][world.random.usize(..4)];
            "sees the loss change"
        }
        8 => {
            let stall = Duration::from_millis(world.random.u64(..5000));
            world.nodes[node].stalled_until = world.now + stall;
            "stalls"
        }
        9 => {
            world.nodes[node].wanted.is_excluded ^= true;
            world.refresh(node);
            "is excluded, or no longer"
        }
        _ => {
            let random = &mut world.random;
            let hosts =
                (random.bool()).then(|| (0..count).filter(|_| random.bool()).map(name).collect());
            let exists = random.u8(..5) > 0;
            for index in 0..count {
                if may_disagree && world.random.bool() {
                    continue;
                }
                let demand = Demand {
                    is_evicted: hosts.is_some() && world.random.u8(..5) == 0,
                    hosts: hosts.clone(),
                    services: Vec::new(),
                };
                let known = &mut world.nodes[index].wanted.addresses;
                known.remove(&address);
                known.extend(exists.then_some((address, demand)));
                world.refresh(index);
            }
            "sees a Service change"
        }
    };
    format!("{} {what}", name(node))
}

/// The nodes that have a running agent and, as far as that knows, may hold the address.
fn eligible(world: &World, address: IpAddr) -> Vec<usize> {
    let is_eligible = |index: &usize| {
        let node = &world.nodes[*index];
        let demand = node.wanted.addresses.get(&address);
        node.agent.is_some()
            && !node.wanted.is_excluded
            && demand.is_some_and(|demand| demand.admits(&name(*index)) && !demand.is_evicted)
    };
    (0..world.nodes.len()).filter(is_eligible).collect()
}

fn run_history(seed: u64) -> Result<(), String> {
    let mut random = fastrand::Rng::with_seed(seed);
    let (nodes, addresses) = (random.usize(2..7), random.usize(1..7));
    let may_disagree = random.bool();
    let mut world = World::new(nodes, addresses, seed);
    (0..nodes).for_each(|node| world.start_agent(node));
    let mut history = Vec::new();
    for _ in 0..random.usize(1..25) {
        let longest = [20, 300, 5000][random.usize(..3)];
        let pause = Duration::from_millis(random.u64(..longest));
        world.run(pause);
        let what = disturb(&mut world, addresses, may_disagree);
        history.push(format!("after {pause:?}, {what}"));
    }
    // Only the network heals. What is off or dead stays so.
    world.loss = 0.0;
    world.nodes.iter_mut().for_each(|node| node.side = 0);
    world.run(Duration::from_secs(40));
    let takeovers = world.takeovers;
    world.run(Duration::from_secs(5));

    let fail = |what: String| Err(format!("{what}\n{}", history.join("\n")));
    if world.takeovers != takeovers {
        return fail("addresses still move".to_owned());
    }
    for address in (0..addresses).map(address) {
        let (holders, eligible) = (world.holders(address), eligible(&world, address));
        let running = holders
            .iter()
            .filter(|it| world.nodes[**it].agent.is_some());
        let is_right = |holder: &usize| match may_disagree {
            true => eligible.contains(holder),
            false => best(eligible.iter().copied(), address) == Some(*holder),
        };
        let is_known = |holder: &usize| world.router.get(&address) == Some(holder);
        if !(eligible.is_empty() || holders.len() == 1)
            || !running.clone().all(is_right)
            || !running.clone().all(is_known)
        {
            let router = world.router.get(&address);
            return fail(format!(
                "{address} is held by {holders:?}; {eligible:?} are eligible, and the router has {router:?}"
            ));
        }
    }
    Ok(())
}

#[test]
fn after_any_history_each_address_has_exactly_one_holder() {
    let first = setting("SIMULATION_SEED").unwrap_or(0);
    for seed in first..first + setting("SIMULATION_HISTORIES").unwrap_or(HISTORIES) {
        if let Err(failure) = run_history(seed) {
            panic!("SIMULATION_SEED={seed}: {failure}");
        }
    }
}
