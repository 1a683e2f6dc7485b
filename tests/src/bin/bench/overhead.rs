//! What a proxy costs the pods on its node, over the same work on a node with no proxy.
//!
//! - *Connect*: the time in a blocking `connect` from a pod to a pod on another node, whose whole
//!   handshake runs on the caller's core. With a proxy the pod dials a ClusterIP; with none, the
//!   backend. Every connection is then accepted and reset. A sample is the median of 50.
//! - *Not ours*: two pods of one node talk directly over a TCP connection, so that each packet
//!   passes the hooks of both. One thread plays both ends: a request and a reply of one byte each,
//!   or bulk data in writes of 64 KiB. The figure is the rate that is lost.
//! - *Idle CPU* is as in `idle`, and *kernel memory* as in `scale` but with no flows.
//!
//! Each ratio is the median of those of single rounds. The cluster has 100 Services.
//! `scale` takes the connect figure again among 10,000.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};
use std::{io, iter};

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Family, Pod, SETTLE, Service, eventually};
use socket2::{Domain, Socket, Type};

use crate::Options;
use crate::crowd::Crowd;
use crate::figure::Bound::AtMost;
use crate::figure::Figure;
use crate::idle::idle_cpu;
use crate::maps::kernel_memory;
use crate::measure::{Rounds, median, on_own_thread, pin_to_core, take_turns};

const SERVICES: usize = 100;
const PORT: u16 = 9000;
const CONNECTS: usize = 50;
const BULK_WRITE: usize = 1 << 16;
/// Many short rounds leave a disturbance less to spoil than a few long ones.
const ROUNDS_A_RUN: usize = 40;

pub fn run(options: &Options) -> Vec<Figure> {
    let crowd = Crowd::start(1, SERVICES);
    let connects = Connects::new(&crowd);
    crowd.start_kube_proxy();
    let idle = idle_cpu(&crowd, SERVICES, options);
    let name = format!("{SERVICES} Services, idle: kernel memory");
    let memory = Figure::new(name, "MiB", kernel_memory(crowd.holdfast()));
    let mut figures = vec![
        idle.must(AtMost(0.8)).aim(AtMost(0.2)),
        memory.must(AtMost(24.0)).aim(AtMost(12.0)),
    ];
    figures.extend(connects.measure(SERVICES, options));
    figures.extend(not_ours(&crowd, options));
    figures
}

/// A Service whose one backend accepts only when told to.
pub struct Connects<'a> {
    clients: &'a [Pod; 3],
    backend: Pod,
    listeners: [TcpListener; 2],
    service: Service,
}

impl<'a> Connects<'a> {
    pub fn new(crowd: &'a Crowd) -> Self {
        let lab = &crowd.lab;
        let backend = crowd.farm_node().pod("acceptor");
        let listeners = Family::BOTH.map(|family| listen(&backend, family).expect("listen"));
        let service = lab.service("acceptor").port(Tcp, 80, PORT);
        lab.apply(&service.slices([&backend]));
        lab.apply(&service);
        Self {
            clients: &crowd.clients,
            backend,
            listeners,
            service,
        }
    }

    pub fn measure(&self, services: usize, options: &Options) -> Vec<Figure> {
        let figures = Family::BOTH.map(|family| {
            let rounds = self.rounds(family, options);
            let ([holdfast, _, direct], [ours, theirs, _]) = (rounds.medians(), rounds.over_last());
            let name = format!("Connect among {services} Services, {}", family.name());
            let ratio =
                Figure::new(format!("{name}, over direct"), "x", ours).beside("kube-proxy", theirs);
            let ratio = ratio.must(AtMost(1.08)).aim(AtMost(1.03));
            [
                Figure::new(name, "µs", holdfast).beside("direct", direct),
                ratio,
            ]
        });
        figures.into_iter().flatten().collect()
    }

    fn rounds(&self, family: Family, options: &Options) -> Rounds<3> {
        let listener = &self.listeners[family as usize];
        let cluster_ip = self.service.cluster_ip(family, 80);
        let targets = [cluster_ip, cluster_ip, self.backend.port(family, PORT)];
        for (client, target) in iter::zip(self.clients, targets) {
            let dial = client.dial(Tcp, target);
            eventually("the backend is reached", SETTLE, || dial.connect());
            listener.accept().expect("accept");
        }
        on_own_thread(|| {
            pin_to_core(0);
            take_turns(ROUNDS_A_RUN * options.runs(), |n| {
                time_connects(&self.clients[n], targets[n], listener).expect("connect")
            })
        })
    }
}

fn time_connects(client: &Pod, to: SocketAddr, listener: &TcpListener) -> io::Result<f64> {
    let sockets = (0..CONNECTS).map(|_| client.socket(Domain::for_address(to), Type::STREAM, None));
    let sockets: Vec<Socket> = sockets.collect::<Result<_, _>>()?;
    let (address, mut times) = (to.into(), Vec::new());
    for socket in sockets {
        socket.set_linger(Some(Duration::ZERO))?;
        socket.set_write_timeout(Some(SETTLE))?;
        let start = Instant::now();
        socket.connect(&address)?;
        times.push(start.elapsed().as_secs_f64() * 1e6);
        let _accepted = listener.accept()?;
        drop(socket);
    }
    Ok(median(times))
}

fn listen(pod: &Pod, family: Family) -> io::Result<TcpListener> {
    let address = pod.port(family, PORT);
    let socket = pod.socket(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_read_timeout(Some(SETTLE))?;
    socket.bind(&address.into())?;
    socket.listen(16)?;
    Ok(socket.into())
}

fn not_ours(crowd: &Crowd, options: &Options) -> [Figure; 2] {
    let pairs = iter::zip(crowd.client_nodes(), &crowd.clients).map(|(node, client)| {
        let neighbour = node.pod(&format!("neighbour-{}", node.name()));
        let listener = listen(&neighbour, V4).expect("listen");
        (client, neighbour, listener)
    });
    let pairs: Vec<_> = pairs.collect();
    let loss = |name: &str, lengths: [usize; 2]| {
        let rounds = on_own_thread(|| {
            pin_to_core(0);
            take_turns(ROUNDS_A_RUN * options.runs(), |n| {
                // Where a socket lies in memory is worth a percent or two, so each round has new ones.
                let (client, _, listener) = &pairs[n];
                let ends = join(client, listener).expect("connect two pods");
                time_exchanges(&ends, lengths).expect("exchange data")
            })
        });
        let [holdfast, kube_proxy, _] = rounds.over_last().map(|time| 100.0 * (1.0 - 1.0 / time));
        Figure::new(format!("Not ours, {name} lost"), "%", holdfast)
            .beside("kube-proxy", kube_proxy)
            .must(AtMost(3.0))
            .aim(AtMost(1.0))
    };
    [
        loss("request rate", [1, 1]),
        loss("bulk throughput", [BULK_WRITE, 0]),
    ]
}

fn join(client: &Pod, listener: &TcpListener) -> io::Result<[TcpStream; 2]> {
    let socket = client.socket(Domain::IPV4, Type::STREAM, None)?;
    socket.connect_timeout(&listener.local_addr()?.into(), SETTLE)?;
    let ends = [socket.into(), listener.accept()?.0];
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_read_timeout(Some(SETTLE))?;
        end.set_write_timeout(Some(SETTLE))?;
    }
    Ok(ends)
}

/// The seconds that it takes to send so many bytes one way and so many back, 200 times.
fn time_exchanges([near, far]: &[TcpStream; 2], lengths: [usize; 2]) -> io::Result<f64> {
    let mut buffer = vec![0; BULK_WRITE];
    let start = Instant::now();
    for _ in 0..200 {
        for ((mut from, mut to), length) in iter::zip([(near, far), (far, near)], lengths) {
            from.write_all(&buffer[..length])?;
            to.read_exact(&mut buffer[..length])?;
        }
    }
    Ok(start.elapsed().as_secs_f64())
}
