//! Keeps all Services routed, doing work only for those that changed.

use std::collections::{BTreeMap, BTreeSet};

use smallvec::SmallVec;

use super::{
    claims::{Claim, Claims, Conflict},
    eviction::{self, Evictions, NoEvictions},
    service::{HealthCheck, Routes, route},
};
use crate::model::{
    Backend, Cluster, Frontend, Name, Node, Placement, Pool, ServicePort, SocketAddress,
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
    Program(Frontend),
    Withdraw(SocketAddress),
    Forget(Backend),
    HealthCheck(Option<HealthCheck>),
    Conflict(Conflict),
    Unsupported(ServicePort),
}

#[derive(Debug, Default)]
pub struct Router {
    dirty: BTreeSet<Name>,
    routed: BTreeMap<Name, Routed>,
    claims: Claims,
    /// The Services of each backend.
    users: BTreeMap<Backend, SmallVec<[Name; 1]>>,
    unsupported: BTreeMap<Name, Vec<ServicePort>>,
    /// Frontends that the maps held at start and no known Service accounts for, under made-up
    /// names. They serve on, and are judged, until the source has been listed.
    adopted: BTreeMap<Name, Frontend>,
}

/// What is needed to undo the routing of a Service.
#[derive(Debug, Default)]
struct Routed {
    frontends: Box<[SocketAddress]>,
    backends: Box<[(Backend, Placement)]>,
    judged: bool,
    has_health_check: bool,
}

impl Router {
    pub fn touch(&mut self, service: &Name) {
        self.dirty.insert(service.clone());
    }

    pub fn touch_all(&mut self) {
        self.dirty.extend(self.routed.keys().cloned());
    }

    pub fn touch_users_of(&mut self, backend: &Backend) {
        self.dirty
            .extend(self.users.get(backend).into_iter().flatten().cloned());
    }

    pub fn adopt(&mut self, frontend: Frontend) {
        let name = Name::new("(adopted)", &frontend.address.to_string());
        self.touch(&name);
        self.adopted.insert(name, frontend);
    }

    /// Lets go of the adopted frontends. Call it after routing the real Services, so that those
    /// take theirs over without a gap.
    pub fn release_adopted(&mut self) {
        self.dirty
            .extend(std::mem::take(&mut self.adopted).into_keys());
    }

    /// Routes one Service that was touched, and returns its name and what follows from that.
    pub fn poll(
        &mut self,
        cluster: &Cluster,
        node: &Node,
        health: &dyn Evictions,
    ) -> Option<(Name, Vec<Update>)> {
        let name = self.dirty.pop_first()?;
        let service = cluster.service(&name);
        let (routes, judged) = match (service, self.adopted.get(&name)) {
            (Some(service), _) => (
                route(service, cluster.slices(&name), node, health),
                !service.health_off,
            ),
            (None, Some(frontend)) => (route_adopted(frontend, health), frontend.retry),
            (None, None) => (Routes::default(), false),
        };
        let old = self.routed.remove(&name).unwrap_or_default();
        let new = Routed {
            frontends: routes
                .frontends
                .iter()
                .map(|frontend| frontend.address)
                .collect(),
            backends: routes.backends.into(),
            judged,
            has_health_check: routes.health_check.is_some(),
        };

        let mut updates = Vec::new();
        self.track_new_backends(&name, &old, &new, &mut updates);
        for frontend in routes.frontends {
            self.claim(
                &name,
                service.map_or(0, |service| service.created),
                frontend,
                &mut updates,
            );
        }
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
        let known = self.unsupported.remove(&name).unwrap_or_default();
        updates.extend(
            routes
                .unsupported
                .iter()
                .filter(|port| !known.contains(port))
                .cloned()
                .map(Update::Unsupported),
        );
        if !routes.unsupported.is_empty() {
            self.unsupported.insert(name.clone(), routes.unsupported);
        }
        if !new.frontends.is_empty() || new.has_health_check {
            self.routed.insert(name.clone(), new);
        }
        Some((name, updates))
    }

    fn claim(
        &mut self,
        service: &Name,
        created: u64,
        frontend: Frontend,
        updates: &mut Vec<Update>,
    ) {
        let address = frontend.address;
        let was_winner = self.claims.winner(&address) == Some(service);
        let conflict = self.claims.add(
            address,
            Claim {
                kind: frontend.kind,
                created,
                service: service.clone(),
            },
        );
        updates.extend(
            conflict
                .filter(|conflict| !self.adopted.contains_key(&conflict.loser))
                .map(Update::Conflict),
        );
        match self.claims.winner(&address) {
            Some(winner) if winner == service => updates.push(Update::Program(frontend)),
            Some(winner) if was_winner => _ = self.dirty.insert(winner.clone()),
            _ => {}
        }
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

    pub fn conflicts(&self) -> impl Iterator<Item = Conflict> {
        self.claims.conflicts()
    }

    pub fn unsupported(&self) -> impl Iterator<Item = (&Name, &ServicePort)> {
        self.unsupported
            .iter()
            .flat_map(|(service, ports)| ports.iter().map(move |port| (service, port)))
    }

    /// The frontends that each Service has won, routed afresh.
    pub fn frontends<'a>(
        &'a self,
        cluster: &'a Cluster,
        node: &'a Node,
        health: &'a dyn Evictions,
    ) -> impl Iterator<Item = (&'a Name, Frontend)> {
        let real = cluster.services().map(move |service| {
            (
                &service.name,
                route(service, cluster.slices(&service.name), node, health),
            )
        });
        let adopted = self
            .adopted
            .iter()
            .map(move |(name, frontend)| (name, route_adopted(frontend, health)));
        real.chain(adopted)
            .flat_map(|(name, routes)| {
                routes
                    .frontends
                    .into_iter()
                    .map(move |frontend| (name, frontend))
            })
            .filter(|(name, frontend)| self.owner(&frontend.address) == Some(name))
    }
}

impl Routed {
    /// Each backend with its placement, and that which it has in `other`, in one pass over both.
    fn beside<'a>(
        &'a self,
        other: &'a Self,
    ) -> impl Iterator<Item = (&'a Backend, &'a Placement, Option<&'a Placement>)> {
        let mut others = other.backends.iter().peekable();
        self.backends.iter().map(move |(backend, placement)| {
            while others.next_if(|(other, _)| other < backend).is_some() {}
            let same = others.next_if(|(other, _)| other == backend);
            (backend, placement, same.map(|(_, placement)| placement))
        })
    }

    fn placement(&self, backend: &Backend) -> Option<&Placement> {
        let index = self
            .backends
            .binary_search_by_key(backend, |(backend, _)| *backend)
            .ok()?;
        Some(&self.backends[index].1)
    }
}

fn route_adopted(frontend: &Frontend, health: &dyn Evictions) -> Routes {
    let health = if frontend.retry { health } else { &NoEvictions };
    let subtract = |pool: &Pool| Pool {
        drop_when_empty: pool.drop_when_empty,
        ..eviction::pool(
            pool.backends.clone(),
            &[],
            pool.draining.iter().copied(),
            health,
        )
    };
    let all: BTreeSet<_> = frontend
        .pools()
        .flat_map(|pool| pool.backends.iter().chain(&pool.draining))
        .collect();
    Routes {
        frontends: vec![Frontend {
            pool: subtract(&frontend.pool),
            inside: frontend.inside.as_ref().map(subtract),
            ..frontend.clone()
        }],
        // Knowing nothing of them, assume the case in which probes prove least.
        backends: all
            .into_iter()
            .map(|backend| {
                (
                    *backend,
                    Placement {
                        node: None,
                        is_pod: true,
                    },
                )
            })
            .collect(),
        ..Routes::default()
    }
}
