//! Keeps all Services routed, doing work only for those that changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use smallvec::SmallVec;

use super::{
    adopted,
    census::Census,
    claims::{Claim, Claims, Conflict},
    direct::{self, DirectReturn, Placements},
    edits::Edits,
    eviction::Evictions,
    routed::Routed,
    service::{HealthCheck, Routes, route},
};
use crate::model::{
    Backend, Cluster, Frontend, FrontendKind, Name, Node, Placement, Protocol, Replaces, Service,
    Slice, SocketAddress,
};

/// A consequence of routing a Service again. They come in an order that is safe to apply.
#[derive(Debug)]
pub enum Update {
    /// A backend is new, or has moved. `judged` is false if all its Services opt out of health.
    Track {
        backend: Backend,
        placement: Placement,
        judged: bool,
    },
    Placements(Placements),
    Program(Frontend, Replaces),
    Withdraw(SocketAddress),
    Forget(Backend),
    HealthCheck(Option<HealthCheck>),
    /// Where the Service's application probe goes from now on.
    CheckTargets(Vec<Backend>),
    Conflict(Conflict),
}

#[derive(Debug, Default)]
pub struct Router {
    direct_return: DirectReturn,
    dirty: BTreeSet<Name>,
    /// Services of which only some slices need to be routed, unless they are dirty too.
    edited: BTreeMap<Name, Edits>,
    /// Of large Services whose last routing was of edited slices alone.
    censuses: BTreeMap<Name, Census>,
    /// Services that are gone. They come last, so that an heir takes a frontend over without a gap.
    leaving: BTreeSet<Name>,
    routed: BTreeMap<Name, Routed>,
    claims: Claims,
    /// The Services of each backend.
    users: BTreeMap<Backend, SmallVec<[Name; 1]>>,
    /// A ClusterIP among these belongs to whoever has put it on the node, such as a DNS cache.
    local_addresses: BTreeSet<IpAddr>,
    /// Frontends that the maps held at start and no saved Service explains, under the name of the
    /// Service that had them or a made-up one. They serve on, and are judged, until the next list.
    adopted: BTreeMap<Name, Vec<Frontend>>,
}

impl Router {
    pub fn new(direct_return: DirectReturn) -> Self {
        Self {
            direct_return,
            ..Self::default()
        }
    }

    pub fn touch(&mut self, service: &Name) {
        self.dirty.insert(service.clone());
    }

    /// Takes what [`Cluster::apply`] tells.
    pub fn on_change(&mut self, service: &Name, former: Option<Slice>) {
        match former {
            Some(slice) => self.edited.entry(service.clone()).or_default().note(slice),
            None => self.touch(service),
        }
    }

    pub fn touch_all(&mut self) {
        self.dirty.extend(self.routed.keys().cloned());
    }

    pub fn touch_users_of(&mut self, backend: &Backend) {
        self.dirty
            .extend(self.users.get(backend).into_iter().flatten().cloned());
    }

    pub fn set_local_addresses(&mut self, addresses: &BTreeSet<IpAddr>, cluster: &Cluster) {
        let changed = &self.local_addresses ^ addresses;
        if changed.is_empty() {
            return;
        }
        self.local_addresses.clone_from(addresses);
        for service in cluster.services() {
            if service.cluster_ips.iter().any(|ip| changed.contains(ip)) {
                self.touch(&service.name);
            }
        }
    }

    pub fn adopt(&mut self, name: Name, frontends: Vec<Frontend>) {
        self.touch(&name);
        self.adopted.insert(name, frontends);
    }

    pub fn adopted_frontends(&self) -> usize {
        self.adopted.values().map(Vec::len).sum()
    }

    pub fn release_adopted(&mut self) {
        self.dirty
            .extend(std::mem::take(&mut self.adopted).into_keys());
    }

    /// What a Service asks for, whether or not it wins each frontend.
    pub fn route(
        &self,
        name: &Name,
        cluster: &Cluster,
        node: &Node,
        health: &dyn Evictions,
    ) -> Routes {
        let (service, slices) = (cluster.service(name), cluster.slices(name));
        let mut routes = match (self.adopted.get(name), service) {
            (Some(frontends), _) => adopted::route(frontends, service, slices, health),
            (None, Some(service)) => {
                let mut routes = route(service, slices, node, health);
                (self.direct_return).apply(&mut routes, service, slices, node, health);
                routes
            }
            (None, None) => Routes::default(),
        };
        let is_ceded = |frontend: &mut _| service.is_some_and(|it| self.cedes(it, frontend));
        let ceded = routes.frontends.extract_if(.., is_ceded);
        routes.ceded = ceded.map(|frontend| frontend.address).collect();
        routes
    }

    fn cedes(&self, service: &Service, frontend: &Frontend) -> bool {
        let address = &frontend.address.address;
        self.local_addresses.contains(address) && service.cluster_ips.contains(address)
    }

    fn next_dirty(&mut self, cluster: &Cluster) -> Option<Name> {
        while let Some(name) = self.dirty.pop_first() {
            if cluster.service(&name).is_some() || self.adopted.contains_key(&name) {
                return Some(name);
            }
            self.leaving.insert(name);
        }
        None
    }

    /// Routes one Service that was touched, and returns its name and what follows from that.
    pub fn poll(
        &mut self,
        cluster: &Cluster,
        node: &Node,
        health: &dyn Evictions,
    ) -> Option<(Name, Vec<Update>)> {
        let name = if let Some(name) = self.next_dirty(cluster) {
            name
        } else if let Some((name, edits)) = self.edited.pop_first() {
            if let Some(updates) = self.route_edits(&name, edits, cluster, node, health) {
                return Some((name, updates));
            }
            self.dirty.insert(name);
            return self.poll(cluster, node, health);
        } else {
            self.leaving.pop_first()?
        };
        self.edited.remove(&name);
        self.censuses.remove(&name);
        let (service, routes) = (
            cluster.service(&name),
            self.route(&name, cluster, node, health),
        );
        let judged = match self.adopted.get(&name) {
            Some(frontends) => adopted::is_judged(frontends),
            None => service.is_some_and(|service| !service.health_off),
        };
        let old = self.routed.remove(&name).unwrap_or_default();
        let served = routes.frontends.iter().map(|frontend| frontend.address);
        let mut claimed: Box<[_]> = served.chain(routes.ceded.iter().copied()).collect();
        claimed.sort_unstable();
        let source = service.filter(|_| !self.adopted.contains_key(&name));
        let source = source.map(|service| (service, cluster.slices(&name)));
        let placements = direct::placements(&routes, source, node);
        let new = Routed {
            has_placements: !placements.is_empty(),
            frontends: claimed,
            has_evictions: routes.has_evictions(health),
            backends: routes.backends.into(),
            judged,
            has_health_check: routes.health_check.is_some(),
            has_check: !routes.check_targets.is_empty(),
        };

        let mut updates = Vec::new();
        self.track_new_backends(&name, &old, &new, &mut updates);
        if old.has_placements || new.has_placements {
            updates.push(Update::Placements(placements));
        }
        let claim = |kind| Claim {
            kind,
            created: service.map_or(0, |service| service.created),
            service: name.clone(),
        };
        for frontend in routes.frontends {
            if self.claim(frontend.address, claim(frontend.kind), &mut updates) {
                updates.push(Update::Program(frontend, Replaces::All));
            }
        }
        // These stay claimed, or another Service could capture them as external IPs.
        for frontend in routes.ceded {
            if self.claim(frontend, claim(FrontendKind::ClusterIp), &mut updates) {
                updates.push(Update::Withdraw(frontend));
            }
        }
        // A frontend that is only changing hands is no conflict.
        let stays =
            |name: &Name| cluster.service(name).is_some() && !self.adopted.contains_key(name);
        updates.retain(|update| match update {
            Update::Conflict(conflict) => stays(&conflict.winner) && stays(&conflict.loser),
            _ => true,
        });
        for frontend in old
            .frontends
            .iter()
            .filter(|old| new.frontends.binary_search(old).is_err())
        {
            self.withdraw(&name, frontend, &mut updates);
        }
        self.forget_old_backends(&name, &old, &new, &mut updates);
        if old.has_health_check || new.has_health_check {
            updates.push(Update::HealthCheck(routes.health_check));
        }
        if old.has_check || new.has_check {
            updates.push(Update::CheckTargets(routes.check_targets));
        }
        if !new.frontends.is_empty() || !new.backends.is_empty() || new.has_health_check {
            self.routed.insert(name.clone(), new);
        }
        Some((name, updates))
    }

    /// Returns `None`, having routed nothing, if the whole Service has to be routed.
    fn route_edits(
        &mut self,
        name: &Name,
        edits: Edits,
        cluster: &Cluster,
        node: &Node,
        health: &dyn Evictions,
    ) -> Option<Vec<Update>> {
        let service = (cluster.service(name)).filter(|_| !self.adopted.contains_key(name))?;
        // How many backends may be evicted depends on how many there are.
        if self.direct_return.concerns(service) || self.routed.get(name)?.has_evictions {
            return None;
        }
        let kept = self.censuses.remove(name);
        let (parts, census) = edits.separate(service, cluster.slices(name), kept)?;
        let [before, after] = parts.map(|slices| route(service, &slices, node, health));
        if after.has_evictions(health) {
            return None;
        }

        let mut whole = self.routed.remove(name)?;
        let [old, new] = [before.backends, after.backends].map(|backends| Routed {
            backends: backends.into(),
            judged: whole.judged,
            ..Routed::default()
        });
        let mut updates = Vec::new();
        self.track_new_backends(name, &old, &new, &mut updates);
        for (former, frontend) in before.frontends.into_iter().zip(after.frontends) {
            let is_ours =
                self.owner(&frontend.address) == Some(name) && !self.cedes(service, &frontend);
            if is_ours && former.pool != frontend.pool {
                updates.push(Update::Program(
                    frontend,
                    Replaces::Only(former.pool.into()),
                ));
            }
        }
        self.forget_old_backends(name, &old, &new, &mut updates);
        whole.replace(&old, new);
        self.routed.insert(name.clone(), whole);
        if census.is_worth_keeping() {
            self.censuses.insert(name.clone(), census);
        }
        Some(updates)
    }

    /// Returns whether the claim wins.
    fn claim(&mut self, frontend: SocketAddress, claim: Claim, updates: &mut Vec<Update>) -> bool {
        let service = claim.service.clone();
        let was_winner = self.claims.winner(&frontend) == Some(&service);
        updates.extend(self.claims.add(frontend, claim).map(Update::Conflict));
        let rival = (self.claims.winner(&frontend)).filter(|winner| **winner != service);
        self.dirty.extend(rival.filter(|_| was_winner).cloned());
        rival.is_none()
    }

    fn withdraw(&mut self, service: &Name, frontend: &SocketAddress, updates: &mut Vec<Update>) {
        let was_winner = self.claims.winner(frontend) == Some(service);
        self.claims.withdraw(frontend, service);
        match self.claims.winner(frontend) {
            None => updates.push(Update::Withdraw(*frontend)),
            Some(heir) if was_winner => _ = self.dirty.insert(heir.clone()),
            Some(_) => {}
        }
    }

    fn track_new_backends(
        &mut self,
        service: &Name,
        old: &Routed,
        new: &Routed,
        updates: &mut Vec<Update>,
    ) {
        for (backend, placement, before) in new.beside(old) {
            if old.judged == new.judged && before == Some(placement) {
                continue;
            }
            let users = self.users.entry(*backend).or_default();
            if !users.contains(service) {
                users.push(service.clone());
            }
            let judged = new.judged || self.is_judged(backend);
            updates.push(Update::Track {
                backend: *backend,
                placement: placement.clone(),
                judged,
            });
        }
    }

    fn forget_old_backends(
        &mut self,
        service: &Name,
        old: &Routed,
        new: &Routed,
        updates: &mut Vec<Update>,
    ) {
        for (backend, ..) in old.beside(new).filter(|(.., after)| after.is_none()) {
            let Some(users) = self.users.get_mut(backend) else {
                continue;
            };
            users.retain(|user| user != service);
            match users
                .first()
                .and_then(|heir| self.routed.get(heir)?.placement(backend))
            {
                Some(placement) => {
                    updates.push(Update::Track {
                        backend: *backend,
                        placement: placement.clone(),
                        judged: self.is_judged(backend),
                    });
                }
                None => {
                    self.users.remove(backend);
                    updates.push(Update::Forget(*backend));
                }
            }
        }
    }

    /// Leaves out the Service that is being routed, which is not in `routed` meanwhile.
    fn is_judged(&self, backend: &Backend) -> bool {
        self.users_of(backend)
            .iter()
            .any(|user| self.routed.get(user).is_some_and(|routed| routed.judged))
    }

    pub fn users_of(&self, backend: &Backend) -> &[Name] {
        self.users.get(backend).map_or(&[], |users| users)
    }

    pub fn placement(&self, backend: &Backend) -> Option<&Placement> {
        let user = self.users_of(backend).first()?;
        self.routed.get(user)?.placement(backend)
    }

    /// Other backends of the same Services, on the same port.
    pub fn siblings_of(&self, backend: &Backend) -> impl Iterator<Item = Backend> {
        let services = self
            .users_of(backend)
            .iter()
            .filter_map(|user| self.routed.get(user));
        let is_sibling = move |other: &Backend| {
            (other.port, other.protocol) == (backend.port, backend.protocol) && other != backend
        };
        services
            .flat_map(|routed| routed.backends.iter().map(|(other, _)| *other))
            .filter(is_sibling)
    }

    /// Every backend in use, sorted, with where it runs and whether health is to judge it.
    pub fn backends(&self) -> impl Iterator<Item = (&Backend, &Placement, bool)> {
        self.users.iter().filter_map(|(backend, users)| {
            Some((
                backend,
                self.routed.get(users.first()?)?.placement(backend)?,
                self.is_judged(backend),
            ))
        })
    }

    pub fn owners(&self) -> impl Iterator<Item = (&SocketAddress, &Name)> {
        self.claims.winners()
    }

    pub fn owner(&self, frontend: &SocketAddress) -> Option<&Name> {
        self.claims.winner(frontend)
    }

    /// The Service that a client reaches by dialling this address, which may be a NodePort.
    pub fn service_at(&self, destination: &SocketAddress) -> Option<&Name> {
        self.owner(destination)
            .or_else(|| self.owner(&destination.as_node_port()))
    }

    /// A Service that has a NodePort in this range.
    pub fn with_node_port(&self, ports: &std::ops::RangeInclusive<u16>) -> Option<&Name> {
        let any: [IpAddr; 2] = [[0u8; 4].into(), [0u8; 16].into()];
        any.into_iter().find_map(|any| {
            let first = SocketAddress::new(any, *ports.start(), Protocol::Tcp);
            let (frontend, winner) = self.claims.first_from(&first)?;
            (frontend.address == any && ports.contains(&frontend.port)).then_some(winner)
        })
    }

    /// A Service that has a frontend on this address.
    pub fn with_frontend(&self, address: IpAddr) -> Option<&Name> {
        let first = SocketAddress::new(address, 0, Protocol::Tcp);
        let (frontend, winner) = self.claims.first_from(&first)?;
        (frontend.address == address).then_some(winner)
    }

    /// A Service that has a backend on this address.
    pub fn with_backend(&self, address: IpAddr) -> Option<&Name> {
        let first = Backend::new(address, 0, Protocol::Tcp);
        let (backend, users) = self.users.range(first..).next()?;
        users.first().filter(|_| backend.address == address)
    }

    pub fn conflicts(&self) -> impl Iterator<Item = Conflict> {
        self.claims.conflicts()
    }

    /// The frontends that each Service has won, routed afresh.
    pub fn frontends<'a>(
        &'a self,
        cluster: &'a Cluster,
        node: &'a Node,
        health: &'a dyn Evictions,
    ) -> impl Iterator<Item = (&'a Name, Frontend)> {
        let nameless = self
            .adopted
            .keys()
            .filter(|name| cluster.service(name).is_none());
        (cluster
            .services()
            .map(|service| &service.name)
            .chain(nameless))
        .flat_map(move |name| {
            let frontends = self.route(name, cluster, node, health).frontends;
            frontends.into_iter().map(move |frontend| (name, frontend))
        })
        .filter(|(name, frontend)| self.owner(&frontend.address) == Some(name))
    }
}
