//! Real rates, for as long as it takes ports and tables to come round. This is the longer tier:
//! `cargo xtask test rates`.

use std::net::UdpSocket;
use std::thread;
use std::time::Duration;

use lb_tests::Family::{V4, V6};
use lb_tests::Protocol::{Tcp, Udp};
use lb_tests::network::{OUTSIDE, PODS};
use lb_tests::{
    Family, Lab, Node, Pod, Protocol, Proxy, Rate, SETTLE, Service, Source, Tally, Xdp, eventually,
};
use socket2::{Domain, Type};

const PORT: u16 = 80;
const TARGET: u16 = 8080;
const HERE: usize = 1;
const THERE: usize = 0;

struct World {
    backend: Pod,
    service: Service,
    lab: Lab,
}

impl World {
    /// One Service, whose one backend is on this node.
    fn start(node: usize, xdp: Xdp) -> Self {
        let builder = Lab::builder().nodes(2).source(Source::Files);
        let builder = builder.xdp(xdp).offload(xdp == Xdp::Off);
        let lab = builder.proxy_on(THERE, Proxy::None).start();
        let backend = lab.node(node).pod("backend");
        let service = publish(&lab, "busy", &backend, TARGET);
        Self {
            backend,
            service,
            lab,
        }
    }

    fn here(&self) -> &Node {
        self.lab.node(HERE)
    }

    fn call_from_outside(
        &self,
        protocol: Protocol,
        family: Family,
        per_second: u32,
        seconds: u32,
    ) -> Tally {
        let rate = Rate {
            protocol,
            client: self.lab.outside(),
            sources: &self.lab.outside_crowd(family),
            frontend: self.here().port(family, self.service.node_port(PORT)),
            server: &self.backend,
            server_port: TARGET,
            delay: Duration::ZERO,
            per_second,
            seconds,
        };
        let tally = rate.run();
        println!("{protocol:?} over {family:?}: {tally:?}");
        tally
    }

    /// Questions from a pod to a ClusterIP.
    fn ask_from(
        &self,
        pod: &Pod,
        (service, target): (&Service, u16),
        delay: u64,
        per_second: u32,
    ) -> Tally {
        let rate = Rate {
            protocol: Udp,
            client: pod,
            sources: &[pod.address(V4)],
            frontend: service.cluster_ip(V4, PORT),
            server: &self.backend,
            server_port: target,
            delay: Duration::from_secs(delay),
            per_second,
            seconds: 20,
        };
        rate.run()
    }
}

fn publish(lab: &Lab, name: &str, backend: &Pod, target: u16) -> Service {
    let service = lab
        .service(name)
        .tcp_and_udp(PORT, target)
        .with_node_ports();
    lab.apply(&service.slices([backend]));
    lab.apply(&service);
    lab.node(HERE)
        .agent()
        .wait_for_routes(service.cluster_ips());
    service
}

#[test]
fn ten_thousand_queries_a_second_to_one_backend_are_all_answered() {
    for (family, xdp) in [(V4, Xdp::Off), (V6, Xdp::Native)] {
        let tally = World::start(THERE, xdp).call_from_outside(Udp, family, 10_000, 60);
        assert_eq!(tally.failed, 0);
    }
}

/// Makes connections that the server closes, and checks that no untranslated packet gets out.
fn connect_from_outside(node: usize, family: Family, per_second: u32, seconds: u32) -> Tally {
    let w = World::start(node, Xdp::Off);
    let ip = if family == V4 { "ip" } else { "ip6" };
    let (pods, outside) = (PODS.of(family), OUTSIDE.of(family));
    w.lab.router().nft(&format!(
        "table inet test {{
            chain leaks {{
                type filter hook prerouting priority raw
                {ip} saddr {pods} {ip} daddr {outside} counter
            }}
        }}"
    ));
    let tally = w.call_from_outside(Tcp, family, per_second, seconds);
    let leaks = w.lab.router().run("nft list chain inet test leaks");
    assert!(leaks.contains("packets 0 "), "{leaks}");
    tally
}

#[test]
fn a_thousand_connections_a_second_to_one_backend_are_on_time() {
    for (node, family) in [(THERE, V4), (HERE, V6)] {
        let tally = connect_from_outside(node, family, 1000, 60);
        assert!(
            tally.failed == 0 && tally.late <= tally.started / 1000,
            "{tally:?}"
        );
    }
}

/// At this rate the ports come round while the backend still has them in TIME_WAIT.
#[test]
fn challenge_acks_of_a_local_backend_reach_the_client_translated() {
    let tally = connect_from_outside(HERE, V4, 4000, 20);
    assert!(tally.late > 0, "no port was reused: {tally:?}");
}

#[test]
fn answers_that_take_five_seconds_arrive_beside_another_pods_short_flows() {
    let w = World::start(THERE, Xdp::Off);
    let slow = publish(&w.lab, "slow", &w.backend, TARGET + 1);
    let [patient, busy] = ["patient", "busy"].map(|name| w.here().pod(name));
    thread::scope(|scope| {
        let churn = scope.spawn(|| w.ask_from(&busy, (&w.service, TARGET), 0, 10_000));
        assert_eq!(w.ask_from(&patient, (&slow, TARGET + 1), 5, 50).failed, 0);
        assert_eq!(churn.join().unwrap().failed, 0);
    });
}

#[test]
fn keep_alives_and_a_stream_from_the_server_keep_their_backend_through_churn() {
    let w = World::start(THERE, Xdp::Off);
    let [client, busy, newcomer] = ["client", "busy", "newcomer"].map(|name| w.here().pod(name));
    let calls = publish(&w.lab, "calls", &w.backend, TARGET + 1);
    let frontend = calls.cluster_ip(V4, PORT);
    let server = w.backend.socket(Domain::IPV4, Type::DGRAM, None).unwrap();
    server.bind(&w.backend.port(V4, TARGET + 1).into()).unwrap();
    server.set_read_timeout(Some(SETTLE)).unwrap();
    let server = UdpSocket::from(server);

    let flows = (0..40).map(|_| client.dial(Udp, frontend).connect().unwrap());
    let flows: Vec<_> = flows.collect();
    let exchange = |clients_send: &dyn Fn(usize) -> bool| {
        for (number, flow) in flows.iter().enumerate() {
            if clients_send(number) {
                flow.send(b"?").unwrap();
                assert_eq!(server.recv_from(&mut [0]).unwrap().1, flow.local_address());
            }
            server.send_to(b"!", flow.local_address()).unwrap();
            assert_eq!(flow.receive(), Ok(b"!".to_vec()));
        }
    };
    exchange(&|_| true);
    thread::sleep(Duration::from_secs(18));
    exchange(&|number| number % 2 == 0);

    assert_eq!(w.ask_from(&busy, (&w.service, TARGET), 0, 10_000).failed, 0);
    w.lab.apply(&calls.slices([&w.backend, &newcomer]));
    eventually("there are two backends", SETTLE, || {
        w.here().agent().programmed_backends(frontend).len() == 2
    });
    exchange(&|number| number % 2 == 0);
}
