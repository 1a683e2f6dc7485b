//! The story that the demo tells and the cluster suite checks: the master loses power.
//!
//! A web Service and a DNS Service each have one backend on the master and one on `worker-1`. The
//! clients are a pod on `worker-2` and, through that node's NodePort, the outside. The apiserver
//! dies with the master, so nobody is left to take the dead endpoints out of their slices.

use std::thread;
use std::time::{Duration, Instant};

use crate::Protocol::{Tcp, Udp};
use crate::{
    Builder, Failure, Family, Lab, Load, Node, Pod, SETTLE, Service, Timeline, eventually,
};

/// No request that starts this long after the loss of power may fail.
pub const RECOVERY: Duration = Duration::from_secs(3);
/// The time between two requests of one client.
pub const INTERVAL: Duration = Duration::from_millis(50);
/// Too short for a retransmitted SYN: a request that meets a dead backend fails.
pub const PATIENCE: Duration = Duration::from_millis(500);

const CALM: Duration = Duration::from_secs(2);
const OUTAGE: Duration = Duration::from_secs(6);

/// The cluster, ready for the story to be played.
pub struct Story {
    pub web: Service,
    pub dns: Service,
    /// The backend of `web` that will die.
    pub web_on_master: Pod,
    pub client: Pod,
    pub lab: Lab,
}

/// A point at which [`Story::play`] lets its caller look around.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    BeforeOutage,
    EndOfOutage,
    MasterIsBack,
}

/// What the clients saw.
pub struct Record {
    pub cut: Instant,
    pub restored: Instant,
    pub clients: Vec<(&'static str, Timeline)>,
}

impl Story {
    /// Starts a three-node lab and waits until both Services answer from all their backends.
    pub fn stage(builder: Builder) -> Self {
        let lab = builder.nodes(3).start();
        let backends = |service| {
            [0, 1].map(|n| {
                lab.node(n)
                    .pod(&format!("{service}-{}", lab.node(n).name()))
            })
        };
        let (web_pods, dns_pods) = (backends("web"), backends("dns"));
        for (web_pod, dns_pod) in web_pods.iter().zip(&dns_pods) {
            web_pod.serve_as(web_pod.name(), &[Tcp], 8080);
            dns_pod.serve_dns();
        }

        let web = lab.service("web").port(Tcp, 80, 8080).with_node_ports();
        let dns = lab.service("dns").port(Udp, 53, 53);
        for (service, pods) in [(&web, &web_pods), (&dns, &dns_pods)] {
            lab.apply(&service.slices(pods));
            lab.apply(service);
        }

        let client = lab.node(2).pod("client");
        let [web_on_master, _] = web_pods;
        let story = Self {
            web,
            dns,
            web_on_master,
            client,
            lab,
        };
        for (name, request) in story.clients() {
            for family in Family::BOTH {
                for node in ["master", "worker-1"] {
                    eventually(
                        &format!("{name} reaches {node} over {family:?}"),
                        SETTLE,
                        || request(family).is_ok_and(|server| server.ends_with(node)),
                    );
                }
            }
        }
        story
    }

    /// The node whose proxy the clients depend on.
    pub fn clients_node(&self) -> &Node {
        self.lab.node(2)
    }

    /// Runs the clients, over IPv4 and IPv6 in turn, while the master goes away and comes back.
    pub fn play(&self, mut look: impl FnMut(Moment)) -> Record {
        let start = |(name, request): (_, Request)| {
            (
                name,
                Load::start(INTERVAL, move |number| request(Family::BOTH[number % 2])),
            )
        };
        let loads = self.clients().map(start);
        let master = self.lab.node(0);

        thread::sleep(CALM);
        look(Moment::BeforeOutage);
        let cut = Instant::now();
        master.cut();

        thread::sleep(OUTAGE);
        look(Moment::EndOfOutage);
        let restored = Instant::now();
        master.restore();

        for (name, load) in &loads {
            eventually(&format!("{name} reaches the master again"), SETTLE, || {
                load.timeline()
                    .during(restored..)
                    .servers()
                    .into_iter()
                    .any(is_on_master)
            });
        }
        thread::sleep(CALM);
        look(Moment::MasterIsBack);
        Record {
            cut,
            restored,
            clients: loads.map(|(name, load)| (name, load.stop())).into(),
        }
    }

    fn clients(&self) -> [(&'static str, Request); 3] {
        let (client, web) = (self.client.clone(), self.web.clone());
        let to_web = move |family| {
            Ok(client
                .dial(Tcp, web.cluster_ip(family, 80))
                .timeout(PATIENCE)
                .ask()?
                .server)
        };

        let (client, dns) = (self.client.clone(), self.dns.clone());
        let to_dns = move |family| {
            client
                .dial(Udp, dns.cluster_ip(family, 53))
                .timeout(PATIENCE)
                .resolve()
        };

        let outside = self.lab.outside().clone();
        let (node, port) = (self.clients_node().addresses(), self.web.node_port(80));
        let to_node_port = move |family| {
            Ok(outside
                .dial(Tcp, (node.of(family), port).into())
                .timeout(PATIENCE)
                .ask()?
                .server)
        };

        [
            ("web", Box::new(to_web)),
            ("DNS", Box::new(to_dns)),
            ("NodePort", Box::new(to_node_port)),
        ]
    }
}

type Request = Box<dyn Fn(Family) -> Result<String, Failure> + Send + Sync>;

/// Whether a server of the story is one of the master's.
pub fn is_on_master(server: &str) -> bool {
    server.ends_with("master")
}

impl Record {
    /// How long after the loss of power the last failed request started.
    pub fn last_failure(&self) -> Option<Duration> {
        let failures = self
            .clients
            .iter()
            .flat_map(|(_, timeline)| timeline.failures());
        failures
            .filter_map(|attempt| attempt.started.checked_duration_since(self.cut))
            .max()
    }

    /// Whether every request succeeded from [`RECOVERY`] after the loss of power on.
    pub fn recovered(&self) -> bool {
        self.last_failure().is_none_or(|last| last < RECOVERY)
    }
}
