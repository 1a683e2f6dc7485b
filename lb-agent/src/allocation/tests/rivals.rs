//! Several allocators at once, with watches that lag, crashes, and writes that arrive at any time.

use std::collections::BTreeSet;

use proptest::{collection::vec, prelude::*};

use super::{add, name, policy};
use crate::{
    allocation::{
        objects::{Cluster, Family, Obstacle, Reservation, Reservations, Service},
        plan::plan,
    },
    model::{Name, fixtures::seeded},
};

/// They overlap, as in a rollout that changes the pool. The first is the one that stays.
const POOLS: [&str; 3] = [
    "192.0.2.1-192.0.2.4,2001:db8::1-2001:db8::2",
    "192.0.2.3-192.0.2.5,192.0.2.1-192.0.2.2,2001:db8::2",
    "192.0.2.1-192.0.2.4,2001:db8::1-2001:db8::2",
];

#[derive(Clone, Debug)]
enum Step {
    /// Creates the Service if there is none.
    Edit(u8, Edit),
    Delete(u8),
    /// Ends the allocator's session, as a crash does, and has it read the Lease.
    Restart(usize),
    /// The allocator's list arrives, or so many events of its watch.
    Learn(usize, usize),
    Plan(usize),
    /// One of the writes that were ever sent reaches the apiserver.
    Deliver(prop::sample::Index),
}

#[derive(Clone, Debug)]
enum Edit {
    Touch,
    Request(Option<u8>),
    DualStack(bool),
    LoadBalancer(bool),
}

fn step() -> impl Strategy<Value = Step> {
    let edit = prop_oneof![
        3 => Just(Edit::Touch),
        2 => prop::option::of(1..7u8).prop_map(Edit::Request),
        1 => any::<bool>().prop_map(Edit::DualStack),
        1 => any::<bool>().prop_map(Edit::LoadBalancer),
    ];
    let allocator = || 0..POOLS.len();
    prop_oneof![
        3 => (0..6u8, edit).prop_map(|(service, edit)| Step::Edit(service, edit)),
        1 => (0..6u8).prop_map(Step::Delete),
        1 => allocator().prop_map(Step::Restart),
        5 => (allocator(), 1..6usize).prop_map(|(allocator, events)| Step::Learn(allocator, events)),
        5 => allocator().prop_map(Step::Plan),
        4 => any::<prop::sample::Index>().prop_map(Step::Deliver),
    ]
}

#[derive(Clone, Default)]
struct Lease {
    version: u32,
    reservations: Reservations,
}

#[derive(Default)]
struct Allocator {
    lease: Lease,
    /// The revision that it has seen, once it has listed.
    revision: Option<usize>,
}

#[derive(Default)]
struct World {
    now: Cluster,
    /// The cluster at each earlier revision.
    past: Vec<Cluster>,
    lease: Lease,
    allocators: [Allocator; POOLS.len()],
    in_transit: Vec<(Name, Reservation)>,
}

impl World {
    fn take(&mut self, step: &Step) {
        match *step {
            Step::Edit(service, ref edit) => self.change(&service.to_string(), |it| match *edit {
                Edit::Touch => {}
                Edit::Request(host) => {
                    it.requested_in_spec = host.map_or(String::new(), |n| format!("192.0.2.{n}"));
                }
                Edit::DualStack(true) => it.families = vec![Family::V4, Family::V6],
                Edit::DualStack(false) => it.families = vec![Family::V4],
                Edit::LoadBalancer(true) => it.is_load_balancer = true,
                // The apiserver clears the status.
                Edit::LoadBalancer(false) => (it.is_load_balancer, it.ingress) = (false, vec![]),
            }),
            Step::Delete(service) => {
                self.past.push(self.now.clone());
                self.now.services.remove(&name(&service.to_string()));
            }
            Step::Restart(index) => {
                self.allocators[index] = Allocator {
                    lease: self.lease.clone(),
                    revision: None,
                };
            }
            Step::Learn(index, events) => {
                let (revision, newest) = (&mut self.allocators[index].revision, self.past.len());
                *revision = Some(revision.map_or(newest, |seen| newest.min(seen + events)));
            }
            Step::Plan(index) => self.plan(index),
            Step::Deliver(_) if self.in_transit.is_empty() => {}
            Step::Deliver(index) => self.deliver(index.index(self.in_transit.len())),
        }
    }

    fn change(&mut self, service: &str, change: impl FnOnce(&mut Service)) {
        self.past.push(self.now.clone());
        let service = add(&mut self.now, service);
        service.version = self.past.len().to_string();
        change(service);
    }

    fn plan(&mut self, index: usize) {
        let Allocator { lease, revision } = &mut self.allocators[index];
        let Some(revision) = *revision else { return };
        let seen = self.past.get(revision).unwrap_or(&self.now);
        let plan = plan(&policy(POOLS[index]), seen, &lease.reservations);
        if plan.reserves_more_than(&lease.reservations) {
            if lease.version != self.lease.version {
                return self.take(&Step::Restart(index));
            }
            (lease.version, lease.reservations) = (lease.version + 1, plan.reservations);
            self.lease = lease.clone();
        }
        self.in_transit.extend(plan.writes);
    }

    fn deliver(&mut self, index: usize) {
        let (name, Reservation { version, addresses }) = self.in_transit.swap_remove(index);
        let Some(service) = (self.now.services.get(&name)).filter(|it| it.version == version)
        else {
            return;
        };
        for old in service.ingress.iter().filter(|it| !addresses.contains(it)) {
            let is_moved = old.is_ipv4() && !service.requested_in_spec.is_empty();
            let is_dropped = !service.families.contains(&Family::of(*old));
            assert!(is_moved || is_dropped, "{name} has lost {old}");
        }
        self.change(name.parts().1, |service| service.ingress = addresses);

        let mut given = BTreeSet::new();
        for address in self.now.services.values().flat_map(|it| &it.ingress) {
            assert!(given.insert(address), "{address} was given twice");
        }
    }

    /// Leaves the first allocator alone until it has nothing to do.
    fn settle(&mut self) {
        for _ in 0..20 {
            self.take(&Step::Learn(0, 1000));
            self.plan(0);
            while !self.in_transit.is_empty() {
                self.deliver(0);
            }
        }
    }

    fn assert_all_are_served_that_can_be(&self) {
        let policy = policy(POOLS[0]);
        let plan = plan(&policy, &self.now, &self.lease.reservations);
        assert_eq!(plan.writes, []);
        let given = BTreeSet::from_iter(self.now.services.values().flat_map(|it| &it.ingress));
        let pool = policy.pool.iter().flat_map(|range| range.addresses());
        let free = Vec::from_iter(pool.filter(|address| !given.contains(address)));
        for (name, service) in self.now.services.iter().filter(|it| it.1.is_load_balancer) {
            let is_told = |obstacle| plan.obstacles.contains(&(name.clone(), obstacle));
            for &family in &service.families {
                let is_of_family = |address: &_| Family::of(*address) == family;
                let requested = service.requested_in_spec.parse().ok().filter(is_of_family);
                let is_right = match requested {
                    Some(address) if service.ingress.contains(&address) => true,
                    Some(address) if free.contains(&address) => false,
                    Some(it) => is_told(Obstacle::InUse(it)) || is_told(Obstacle::OutsidePool(it)),
                    None if service.ingress.iter().any(is_of_family) => true,
                    None => !free.iter().any(is_of_family) && is_told(Obstacle::Exhausted(family)),
                };
                assert!(is_right, "{name} lacks an {family} address: {service:?}");
            }
        }
    }
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn no_address_is_given_twice_or_moved_unasked_and_in_the_end_none_is_withheld(
        steps in vec(step(), 0..150),
    ) {
        let mut world = World::default();
        steps.iter().for_each(|step| world.take(step));
        world.settle();
        world.assert_all_are_served_that_can_be();
    }
}
