//! A node on which the released agent has gathered every kind of state.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::{
    Answer, Builder, Connection, Failure, Family, Host, Lab, Load, Node, Pod, Protocol, Proxy,
    SETTLE, Service, eventually,
};
use serde_json::json;

pub const PORT: u16 = 80;
const TARGET: u16 = 8080;
/// The port of `frail`, on which one backend has died.
const FRAIL_TARGET: u16 = 8081;
/// So many that an affinity which was lost is unlikely to be made again by chance.
const STICKY_BACKENDS: u16 = 12;

pub struct World {
    pub client: Pod,
    /// The first is here, and the others on the node before.
    backends: [Pod; 3],
    /// A NodePort Service of all the backends.
    pub web: Service,
    /// It has session affinity.
    sticky: Service,
    /// Its last backend is evicted.
    frail: Service,
    pub lab: Lab,
}

/// What must outlast an upgrade.
pub struct Traffic<'a> {
    world: &'a World,
    open: Vec<(Connection, Answer)>,
    affinities: Vec<String>,
    fresh: Load,
}

impl World {
    /// Only the last node runs a proxy.
    pub fn start(builder: Builder, proxy: Proxy) -> Self {
        let lab = builder.nodes(2).proxy(Proxy::None).start();
        let (there, here) = (lab.node(0), lab.node(1));
        let backends = [here.pod("near"), there.pod("far-1"), there.pod("far-2")];
        let client = here.pod("client");

        let web = lab.service("web").tcp_and_udp(PORT, TARGET);
        let frail = lab.service("frail").port(Tcp, PORT, FRAIL_TARGET);
        let (web, frail) = (web.with_node_ports(), frail.with_node_ports());
        let frail_servers = backends.each_ref().map(|pod| {
            pod.serve(TARGET);
            pod.serve(FRAIL_TARGET)
        });
        for service in [&web, &frail] {
            lab.apply(service);
            lab.apply(&service.slices(&backends));
        }
        let sticky = lab.service("sticky").port(Tcp, PORT, TARGET);
        let sticky = sticky
            .with_node_ports()
            .spec(json!({ "sessionAffinity": "ClientIP" }));
        lab.apply(&sticky);
        for port in (9000..).take(STICKY_BACKENDS.into()) {
            let name = format!("port-{port}");
            backends[1].serve_as(&name, &[Tcp], port);
            let slices = sticky.slices([&backends[1]]);
            lab.apply(&slices.suffix(&name).target_port(port));
        }

        let world = Self {
            client,
            backends,
            web,
            sticky,
            frail,
            lab,
        };
        world.start_proxy(proxy);
        eventually("every TCP backend has passed a probe", SETTLE, || {
            let backends = world.here().agent().backends();
            let mut probed = backends.iter().filter(|backend| backend.protocol == "TCP");
            probed.all(|backend| backend.state == "healthy")
        });
        frail_servers[2].stop();
        eventually("the dead backend is evicted", SETTLE, || {
            world.has_eviction()
        });
        world
    }

    pub fn here(&self) -> &Node {
        self.lab.node(1)
    }

    pub fn start_proxy(&self, proxy: Proxy) {
        self.here().start_proxy(proxy);
        self.here().wait_for_proxy();
    }

    /// Every kind of client, with each address at which it calls a Service.
    pub fn paths(&self, service: &Service) -> Vec<(Host, SocketAddr)> {
        let paths = |family| {
            let cluster_ip = service.cluster_ip(family, PORT);
            let node_port = self.here().port(family, service.node_port(PORT));
            [
                (Host::clone(&self.client), cluster_ip),
                (Host::clone(&self.client), node_port),
                (Host::clone(self.here()), cluster_ip),
                (self.lab.outside().clone(), node_port),
            ]
        };
        Family::BOTH.into_iter().flat_map(paths).collect()
    }

    /// Whether the kernel has just the living backends of `frail`, or else what it has.
    fn has_eviction(&self) -> Result<(), BTreeSet<SocketAddr>> {
        Family::BOTH.into_iter().try_for_each(|family| {
            let frontend = self.frail.cluster_ip(family, PORT);
            let found = self.here().agent().programmed_backends(frontend);
            let living = self.backends[..2].iter();
            let living = living.map(|pod| pod.port(family, FRAIL_TARGET)).collect();
            if found == living { Ok(()) } else { Err(found) }
        })
    }

    fn affinities(&self) -> Vec<String> {
        let paths = self.paths(&self.sticky).into_iter();
        paths
            .map(|(host, to)| host.ask(Tcp, to).unwrap().server)
            .collect()
    }

    pub fn traffic(&self) -> Traffic<'_> {
        let paths = self.paths(&self.web);
        let mut traffic = Traffic {
            world: self,
            open: Vec::new(),
            affinities: self.affinities(),
            // Each is used again a little later, so some are open at every step of a start.
            fresh: Load::start(Duration::from_millis(5), move |number| {
                let (host, to) = &paths[number % paths.len()];
                let protocol = [Tcp, Tcp, Udp][number % 3];
                let converse = || {
                    let connection = host.dial(protocol, *to).connect()?;
                    let first = connection.ask()?;
                    std::thread::sleep(Duration::from_millis(100));
                    match connection.ask()? {
                        second if second == first => Ok(first.server),
                        second => Err(Failure::Other(format!("{first:?} became {second:?}"))),
                    }
                };
                converse().map_err(|failure: Failure| {
                    Failure::Other(format!(
                        "{protocol:?}, {} to {to}: {failure:?}",
                        host.name()
                    ))
                })
            }),
        };
        for _ in 0..3 {
            traffic.open_more();
        }
        traffic
    }
}

impl Traffic<'_> {
    /// Opens a flow of each protocol on each path, and keeps it.
    pub fn open_more(&mut self) {
        for (host, to) in self.world.paths(&self.world.web) {
            for protocol in Protocol::BOTH {
                let connection = host.dial(protocol, to).connect().unwrap();
                let answer = connection.ask().unwrap();
                self.open.push((connection, answer));
            }
        }
    }

    /// Each flow has its server, which sees the same peer. Affinities and the eviction stand.
    #[track_caller]
    pub fn assert_intact(&self) {
        for (connection, answer) in &self.open {
            assert_eq!(connection.ask().as_ref(), Ok(answer), "{connection:?}");
        }
        assert_eq!(self.world.affinities(), self.affinities);
        assert_eq!(self.world.has_eviction(), Ok(()));
    }

    /// Goes on for some more connections, and checks that none at all has failed.
    #[track_caller]
    pub fn finish(self) {
        let now = Instant::now();
        eventually("every path is tried again", SETTLE, || {
            self.fresh.timeline().during(now..).attempts().len() >= 24
        });
        self.assert_intact();
        let timeline = self.fresh.stop();
        let (failures, all) = (timeline.failures(), timeline.attempts().len());
        assert!(failures.is_empty(), "of {all}, these failed: {failures:?}");
    }
}
