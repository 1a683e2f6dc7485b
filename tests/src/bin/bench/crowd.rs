//! A cluster with many Services, and a node each for Holdfast, kube-proxy and no proxy at all.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Lab, Node, Object, Pod, Proxy, Service, Source};

use crate::catalogue;
use crate::farm::Farm;
use crate::measure::{await_answer, await_quiet, median, serving_after};
use crate::packet::TARGET_PORT;

const FARM: usize = 2;
const HOLDFAST: usize = 3;
const KUBE_PROXY: usize = 4;
const NO_PROXY: usize = 5;

pub struct Crowd {
    /// A pod on each of the client nodes.
    pub clients: [Pod; 3],
    pub farm: Farm,
    /// Services from all over the catalogue. A proxy is serving once they all answer.
    pub sample: Vec<SocketAddr>,
    /// The Service whose endpoint changes.
    moving: Service,
    pub lab: Lab,
}

impl Crowd {
    /// Holdfast is serving; kube-proxy has yet to be started.
    pub fn start(apiservers: u8, services: usize) -> Self {
        let builder = Lab::builder().nodes(6).proxy(Proxy::None);
        let lab = builder.source(Source::ApiServers(apiservers)).start();
        let farm = Farm::start(&lab, lab.node(FARM), [TARGET_PORT]);
        let etcd = if apiservers == 1 {
            lab.node(0)
        } else {
            lab.router()
        };
        catalogue::store(etcd, services, lab.node(FARM).name());

        // Objects reach an apiserver's cache in order, and no proxy's time is to include that.
        let moving = lab.service("moving").port(Tcp, 80, TARGET_PORT);
        lab.apply(&moving.slices([farm.endpoint(0)]));
        lab.apply(&moving);
        let last = moving.cluster_ip(V4, 80);
        let clients =
            [HOLDFAST, KUBE_PROXY, NO_PROXY].map(|n| lab.node(n).pod(&format!("client-{n}")));
        let crowd = Self {
            clients,
            farm,
            sample: sample(services),
            moving,
            lab,
        };
        crowd.holdfast().start_proxy(Proxy::holdfast());
        await_answer(&crowd.clients[0], last, |_| true);
        crowd
    }

    pub fn farm_node(&self) -> &Node {
        self.lab.node(FARM)
    }

    pub fn holdfast(&self) -> &Node {
        self.lab.node(HOLDFAST)
    }

    pub fn kube_proxy(&self) -> &Node {
        self.lab.node(KUBE_PROXY)
    }

    /// Those of Holdfast, of kube-proxy and of no proxy.
    pub fn client_nodes(&self) -> [&Node; 3] {
        [HOLDFAST, KUBE_PROXY, NO_PROXY].map(|n| self.lab.node(n))
    }

    /// Starts the agent of a client's node afresh, with no pins and no snapshot. Returns the seconds
    /// until it serves.
    pub fn start_afresh(&self, client: usize) -> f64 {
        let node = self.client_nodes()[client];
        node.proxy().kill();
        node.agent().lose_kernel_state();
        fs::remove_dir_all(node.agent().state_dir()).expect("remove the snapshot");
        let start = Instant::now();
        node.proxy().start();
        let seconds = serving_after(start, &self.clients[client], &self.sample);
        await_quiet(node);
        seconds
    }

    /// Returns the seconds until it serves.
    pub fn start_kube_proxy(&self) -> f64 {
        let start = Instant::now();
        self.kube_proxy().start_proxy(Proxy::Nftables);
        serving_after(start, &self.clients[1], &self.sample)
    }

    /// Moves a Service from one backend to the next, again and again. Returns the median of the
    /// milliseconds until each of the first two clients had followed.
    pub fn time_writes(&self, count: usize) -> [f64; 2] {
        let writes = Vec::from_iter((1..=count).map(|backend| self.write(backend)));
        [0, 1].map(|n| median(writes.iter().map(|times| times[n])))
    }

    fn write(&self, backend: usize) -> [f64; 2] {
        // kube-proxy syncs at most once a second, and is not to be timed waiting for that.
        thread::sleep(Duration::from_secs(1));
        let slices = self.moving.slices([self.farm.endpoint(backend)]);
        let ipv4_slice = &slices.manifests()[0];
        let (name, start) = (Farm::addresses(backend).v4.to_string(), Instant::now());
        let follow = |n: usize| {
            let to = self.moving.cluster_ip(V4, 80);
            await_answer(&self.clients[n], to, |server| server == name);
            start.elapsed().as_secs_f64() * 1e3
        };
        thread::scope(|scope| {
            let clients = [0, 1].map(|n| scope.spawn(move || follow(n)));
            self.lab.apply(ipv4_slice);
            clients.map(|client| client.join().expect("the change arrives"))
        })
    }
}

/// Twenty of the first `services`, with the first and the last.
pub fn sample(services: usize) -> Vec<SocketAddr> {
    (0..20)
        .map(|n| catalogue::cluster_ip(n * (services - 1) / 19))
        .collect()
}
