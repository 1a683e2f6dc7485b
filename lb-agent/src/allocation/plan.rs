//! Which Service gets which address.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use super::objects::{
    ADDRESSES_ANNOTATION, Cluster, Family, Obstacle, Reservation, Reservations, Service,
};
use crate::{
    model::{AddressRange, Name},
    source::printable,
};

/// So many fit into the 256 KiB that a Lease has for annotations, however long the names are.
/// Further Services wait until some of these have been written.
pub const MAX_RESERVATIONS: usize = 1000;

/// What the operator has asked for.
#[derive(Clone, Debug)]
pub struct Policy {
    /// Addresses are given in this order.
    pub pool: Vec<AddressRange>,
    /// Only Services with exactly this `loadBalancerClass`, or lack of one, are served.
    pub class: Option<String>,
}

#[derive(Debug, Default)]
pub struct Plan {
    /// The earlier reservations that still bind, and the new ones.
    pub reservations: Reservations,
    /// The statuses to write, once the Lease holds `reservations`.
    pub writes: Vec<(Name, Reservation)>,
    pub obstacles: Vec<(Name, Obstacle)>,
}

impl Plan {
    /// Whether the Lease must be written. Reservations in it that no longer bind do no harm, and
    /// stay until there is a new one.
    pub fn reserves_more_than(&self, stored: &Reservations) -> bool {
        (self.reservations.iter()).any(|(name, reservation)| stored.get(name) != Some(reservation))
    }
}

impl Policy {
    fn serves(&self, service: &Service) -> bool {
        service.is_load_balancer
            && service.class == self.class
            && !service.is_terminating
            && !service.has_foreign_ingress
    }

    fn contains(&self, address: IpAddr) -> bool {
        self.pool.iter().any(|range| range.contains(&address))
    }

    fn addresses(&self, family: Family) -> impl Iterator<Item = IpAddr> {
        let is_of_family = move |range: &&AddressRange| range.is_ipv6() == (family == Family::V6);
        (self.pool.iter().filter(is_of_family)).flat_map(AddressRange::addresses)
    }
}

/// `cluster` must be no older than `earlier`, the reservations in the Lease.
pub fn plan(policy: &Policy, cluster: &Cluster, earlier: &Reservations) -> Plan {
    let mut reservations = earlier.clone();
    reservations.retain(|name, reservation| {
        (cluster.services.get(name)).is_some_and(|service| service.version == reservation.version)
    });
    let mut users = Users::of(cluster, &reservations);

    let mut served = Vec::from_iter(cluster.services.iter().filter(|(_, it)| policy.serves(it)));
    served.sort_by_key(|(_, service)| &service.created);
    let mut kept = BTreeSet::new();
    let mut drafts: Vec<_> = (served.iter())
        .map(|(name, service)| Draft::new(name, service, policy, &mut kept))
        .filter(|draft| !reservations.contains_key(draft.name))
        .collect();

    // Requests come first, so that no address that is asked for goes to a Service that takes any.
    for draft in &mut drafts {
        draft.take_requested(policy, &mut users);
    }
    for family in [Family::V4, Family::V6] {
        let mut candidates = policy.addresses(family).peekable();
        let shortage = match candidates.peek() {
            Some(_) => Obstacle::Exhausted(family),
            None => Obstacle::NoPool(family),
        };
        for draft in drafts.iter_mut().filter(|draft| draft.takes_any(family)) {
            match candidates.find(|address| users.claim_unused(*address, draft.name)) {
                Some(address) => draft.addresses.push(address),
                None => draft.obstacles.push(shortage.clone()),
            }
        }
    }

    let mut obstacles = Vec::new();
    for draft in drafts {
        let name = draft.name;
        match draft.reservation() {
            None => obstacles.extend(draft.obstacles.into_iter().map(|it| (name.clone(), it))),
            Some(_) if reservations.len() >= MAX_RESERVATIONS => {}
            Some(reservation) => _ = reservations.insert(name.clone(), reservation),
        }
    }
    let write = |(name, _): (&Name, _)| Some((name.clone(), reservations.get(name)?.clone()));
    Plan {
        writes: served.into_iter().filter_map(write).collect(),
        reservations,
        obstacles,
    }
}

/// For each address in use, the Service that alone uses it. `None` stands for anything else: a
/// Node, a ClusterIP or several Services.
struct Users<'a>(BTreeMap<IpAddr, Option<&'a Name>>);

impl<'a> Users<'a> {
    fn of(cluster: &'a Cluster, reservations: &Reservations) -> Self {
        let mut users = Self(BTreeMap::new());
        for addresses in cluster.nodes.values() {
            users.add(addresses, None);
        }
        for (name, service) in &cluster.services {
            users.add(&service.cluster_ips, None);
            users.add(&service.external_ips, Some(name));
            if service.is_load_balancer {
                users.add(&service.ingress, Some(name));
            }
            if let Some(reservation) = reservations.get(name) {
                users.add(&reservation.addresses, Some(name));
            }
        }
        users
    }

    fn add(&mut self, addresses: &[IpAddr], user: Option<&'a Name>) {
        for address in addresses {
            let known = self.0.entry(*address).or_insert(user);
            if *known != user {
                *known = None;
            }
        }
    }

    /// Succeeds if no other than this Service uses the address.
    fn claim(&mut self, address: IpAddr, service: &'a Name) -> bool {
        *self.0.entry(address).or_insert(Some(service)) == Some(service)
    }

    fn claim_unused(&mut self, address: IpAddr, service: &'a Name) -> bool {
        !self.0.contains_key(&address) && self.claim(address, service)
    }
}

/// The status that a Service is to have.
struct Draft<'a> {
    name: &'a Name,
    service: &'a Service,
    /// `None` if the request is not valid. The Service then gets nothing new.
    requested: Option<Vec<IpAddr>>,
    addresses: Vec<IpAddr>,
    obstacles: Vec<Obstacle>,
}

impl<'a> Draft<'a> {
    /// Starts from the addresses that the Service has. It loses one of the pool if it no longer has
    /// that family, or if an older Service has `kept` the same. Others are not ours to take away.
    fn new(
        name: &'a Name,
        service: &'a Service,
        policy: &Policy,
        kept: &mut BTreeSet<IpAddr>,
    ) -> Self {
        let mut addresses = service.ingress.clone();
        addresses.retain(|&address| {
            !policy.contains(address)
                || service.families.contains(&Family::of(address)) && kept.insert(address)
        });
        let (requested, obstacles) = match requested_by(service) {
            Ok(requested) => (Some(requested), Vec::new()),
            Err(cause) => (None, vec![Obstacle::InvalidRequest(cause)]),
        };
        Self {
            name,
            service,
            requested,
            addresses,
            obstacles,
        }
    }

    /// A Service whose request cannot be met stays at the address that it has.
    fn take_requested(&mut self, policy: &Policy, users: &mut Users<'a>) {
        for &address in self.requested.iter().flatten() {
            if self.addresses.contains(&address) {
                continue;
            }
            if !policy.contains(address) {
                self.obstacles.push(Obstacle::OutsidePool(address));
            } else if users.claim(address, self.name) {
                (self.addresses).retain(|old| Family::of(*old) != Family::of(address));
                self.addresses.push(address);
            } else {
                self.obstacles.push(Obstacle::InUse(address));
            }
        }
    }

    /// Whether it needs an address of the family, and has asked for none in particular.
    fn takes_any(&self, family: Family) -> bool {
        let lacks = |addresses: &[IpAddr]| addresses.iter().all(|it| Family::of(*it) != family);
        self.service.families.contains(&family)
            && lacks(&self.addresses)
            && self.requested.as_deref().is_some_and(lacks)
    }

    /// `None` if the status is right as it is.
    fn reservation(&self) -> Option<Reservation> {
        (self.addresses != self.service.ingress).then(|| {
            let mut addresses = self.addresses.clone();
            let primary = self.service.families.first();
            addresses.sort_by_key(|address| Some(&Family::of(*address)) != primary);
            Reservation {
                version: self.service.version.clone(),
                addresses,
            }
        })
    }
}

/// At most one address of each of the Service's families.
fn requested_by(service: &Service) -> Result<Vec<IpAddr>, String> {
    let annotated = service.requested_in_annotation.split(',');
    let entries = annotated
        .map(|text| (ADDRESSES_ANNOTATION, text.trim()))
        .chain([("spec.loadBalancerIP", service.requested_in_spec.trim())]);
    let mut requested = BTreeMap::new();
    for (field, text) in entries.filter(|(_, text)| !text.is_empty()) {
        let address: IpAddr = (text.parse())
            .map_err(|_| format!("{field}: \"{}\" is not an IP address", printable(text)))?;
        let family = Family::of(address);
        if !service.families.contains(&family) {
            return Err(format!(
                "{field}: {address} is requested, but spec.ipFamilies lacks {family}"
            ));
        }
        if let Some(other) = requested
            .insert(family, address)
            .filter(|it| *it != address)
        {
            return Err(format!(
                "{field}: both {other} and {address} are requested, but a Service gets one {family} address"
            ));
        }
    }
    Ok(requested.into_values().collect())
}
