//! The allocator's I/O. A *session* reads the Lease, lists and watches, and carries out plans. It
//! ends at any failure to read, or when another allocator has written the Lease.

use std::{cell::RefCell, convert::Infallible, time::Duration};

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1;
use tokio::{
    sync::Notify,
    task::JoinSet,
    time::{sleep, sleep_until},
};

use super::{
    api::{self, Lease},
    objects::Cluster,
    outbox::{Outbox, Outcome, Write, pause_after},
    plan::{Policy, plan},
    wire,
};
use crate::{
    health::Clock,
    model::Name,
    source::apiserver::{Connection, Credentials, Watched, collection},
};

/// Changes are gathered for so long, since each plan reads every Service.
const GATHER: Duration = Duration::from_millis(20);
/// A session that has lasted this long was no failure to start one.
const STEADY: Duration = Duration::from_secs(10);
/// Services should not wait long for an apiserver that has returned.
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// What outlasts a session.
struct Allocator {
    policy: Policy,
    clock: Clock,
    outbox: Outbox,
    in_flight: JoinSet<(Write, Outcome)>,
}

/// Allocates for ever, whatever the apiservers do.
pub async fn run(credentials: Credentials, lease: Name, policy: Policy) -> Infallible {
    let mut allocator = Allocator {
        policy,
        clock: Clock::start(),
        outbox: Outbox::default(),
        in_flight: JoinSet::new(),
    };
    let (mut turn, mut failures) = (0, 0);
    loop {
        let start = allocator.clock.now();
        let result = allocator.session(&credentials, turn, &lease).await;
        if result.is_ok() || allocator.clock.now().since(start) > STEADY {
            failures = 0;
        }
        // The jitter keeps two allocators from meeting again.
        let pause = pause_after(failures).min(LONGEST_PAUSE);
        let pause = pause.mul_f32(0.5 + fastrand::f32() / 2.0);
        match result {
            Ok(()) => tracing::info!("another allocator has written the Lease; reading anew"),
            Err(error) => {
                tracing::warn!("{error:#}; trying again");
                (turn, failures) = (turn + 1, failures + 1);
            }
        }
        sleep(pause).await;
    }
}

impl Allocator {
    async fn session(
        &mut self,
        credentials: &Credentials,
        turn: usize,
        lease: &Name,
    ) -> Result<()> {
        let connection = Connection::open(credentials, turn).await;
        let connection = connection.context("cannot connect to the apiserver")?;
        // In this order, the lists show the outcome of every reservation that the Lease has dropped.
        let lease = Lease::read(&connection, lease).await?;
        let (services, nodes) = (
            collection::<v1::Service>(None),
            collection::<v1::Node>(None),
        );
        let (cluster, changed) = (RefCell::new(Cluster::default()), Notify::new());
        let on_service = |event: Watched<wire::Service>| {
            let services = &mut cluster.borrow_mut().services;
            match event {
                Watched::Applied(service) => services.extend([service.convert()]),
                Watched::Deleted(service) => _ = services.remove(&service.convert().0),
            }
            changed.notify_one();
        };
        let on_node = |event: Watched<wire::Node>| {
            let nodes = &mut cluster.borrow_mut().nodes;
            let is_news = match event {
                Watched::Applied(node) => {
                    let (name, addresses) = node.convert();
                    nodes.insert(name, addresses.clone()) != Some(addresses)
                }
                Watched::Deleted(node) => nodes.remove(&node.convert().0).is_some(),
            };
            if is_news {
                changed.notify_one();
            }
        };
        let listed = connection.list(&services, |it| on_service(Watched::Applied(it)));
        let services_version = listed.await.context("cannot list Services")?;
        let listed = connection.list(&nodes, |it| on_node(Watched::Applied(it)));
        let nodes_version = listed.await.context("cannot list Nodes")?;
        tracing::info!("watching {} Services", cluster.borrow().services.len());

        tokio::select! {
            failure = connection.watch(&services, services_version, on_service) => {
                Err(failure).context("cannot watch Services")
            }
            failure = connection.watch(&nodes, nodes_version, on_node) => {
                Err(failure).context("cannot watch Nodes")
            }
            result = self.allocate(&connection, lease, &cluster, &changed) => result,
        }
    }

    /// Returns once another allocator has written the Lease.
    async fn allocate(
        &mut self,
        connection: &Connection,
        mut lease: Lease,
        cluster: &RefCell<Cluster>,
        changed: &Notify,
    ) -> Result<()> {
        loop {
            let plan = plan(&self.policy, &cluster.borrow(), &lease.reservations);
            if plan.reserves_more_than(&lease.reservations) {
                match lease.store(connection, plan.reservations.clone()).await? {
                    Some(stored) => lease = stored,
                    None => return Ok(()),
                }
            }
            self.outbox
                .follow(plan, &cluster.borrow(), self.clock.now());
            self.send_until_changed(connection, changed).await?;
            sleep(GATHER).await;
        }
    }

    /// Also returns after a refusal, which the next plan turns into an Event.
    async fn send_until_changed(
        &mut self,
        connection: &Connection,
        changed: &Notify,
    ) -> Result<()> {
        loop {
            while let Some(write) = self.outbox.start(self.clock.now()) {
                let connection = connection.clone();
                self.in_flight.spawn(async move {
                    let outcome = api::send(&connection, &write).await;
                    (write, outcome)
                });
            }
            let due = self.outbox.next_due();
            let wake = self.clock.instant(due.unwrap_or_default());
            tokio::select! {
                biased;
                Some(finished) = self.in_flight.join_next() => {
                    let (write, outcome) = finished?;
                    if matches!(outcome, Outcome::Refused(_)) {
                        changed.notify_one();
                    }
                    self.outbox.finish(&write, outcome, self.clock.now());
                }
                () = changed.notified() => return Ok(()),
                () = sleep_until(wake.into()), if due.is_some() => {}
            }
        }
    }
}
