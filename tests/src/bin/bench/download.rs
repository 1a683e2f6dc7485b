//! The CPU time that an entry node spends on each byte of a download from another node's backend.
//!
//! One kernel thread serves the entry node's uplink, and its time is what counts. It has a core to
//! itself, or it would run other devices' soft interrupts. It is woken at most every 100 µs, as by a
//! card that moderates its interrupts. The switch's port has a thread too, so that what follows a
//! frame's departure is not counted.
//!
//! Each proxy has its own entry node, and they take turns with one IPv4 connection. Offload is off,
//! so the wire carries frames of 1,500 bytes, which every receiver may join again with GRO.

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Host, Lab, Proxy, SETTLE, eventually};
use socket2::{Domain, Type};

use crate::Options;
use crate::figure::Bound::AtLeast;
use crate::figure::Figure;
use crate::lane::{receive_on_own_thread, set_device};
use crate::measure::{interleave, pin_task_to_core, pin_to_core, task_cpu_time};

const TARGET: u16 = 8080;
const MIB: usize = 1 << 20;

pub fn run(options: &Options) -> Vec<Figure> {
    let [tc, xdp, kube_proxy] = measure(options);
    let figures = [("TC", tc), ("XDP", xdp)].map(|(path, ours)| {
        let name = format!("Download, entry node's CPU in {path}");
        [
            Figure::new(&name, "ms/GiB", ours).beside("kube-proxy", kube_proxy),
            Figure::new(
                format!("{name}, kube-proxy's over ours"),
                "x",
                kube_proxy / ours,
            )
            .must(AtLeast(5.0))
            .aim(AtLeast(20.0)),
        ]
    });
    figures.into_iter().flatten().collect()
}

fn measure(options: &Options) -> [f64; 3] {
    let lab = Lab::builder()
        .nodes(4)
        .offload(false)
        .proxy(Proxy::holdfast_with(&["--direct-return"]))
        .proxy_on(
            2,
            Proxy::holdfast_with(&["--direct-return", "--xdp=native"]),
        )
        .proxy_on(3, Proxy::Nftables)
        .start();
    for host in [lab.outside(), lab.node(0)] {
        host.run("ethtool -K eth0 gro on");
    }
    let pod = lab.node(0).pod("files");
    let server = pod.serve(TARGET + 1);
    let entries = [1, 2, 3].map(|index| {
        let (node, addresses) = (lab.node(index), lab.node(index).virtual_ips());
        let service = lab.service(&format!("files-{index}")).port(Tcp, 80, TARGET);
        let service = service.port(Tcp, 81, TARGET + 1).load_balancer(addresses);
        lab.apply(&service.slices([&pod]));
        lab.apply(&service);
        // A veth has a receive ring only with GRO or XDP, and takes frames from XDP only with that.
        node.run("ethtool -K eth0 gro on");
        lab.router()
            .run(&format!("ethtool -K {} gro on", node.name()));
        eventually("the Service takes its usual path", SETTLE, || {
            let answer = lab.outside().ask(Tcp, (addresses.v4, 81).into());
            answer
                .is_ok_and(|it| (it.peer.ip() == lab.outside().address(V4)) == node.runs_holdfast())
        });
        receive_on_own_thread(lab.router(), node.name());
        let receiver = receive_on_own_thread(node, "eth0");
        pin_task_to_core(receiver, 1);
        set_device(node, "eth0", "gro_flush_timeout", 100_000);
        set_device(node, "eth0", "napi_defer_hard_irqs", 1);
        (SocketAddr::from((addresses.v4, 80)), receiver)
    });
    server.stop();

    let (listener, mebibytes) = (listen(&pod), options.size(256, 16));
    pin_to_core(0);
    interleave(options.runs(), |n| {
        let (frontend, receiver) = entries[n];
        let before = task_cpu_time(receiver);
        thread::scope(|scope| {
            scope.spawn(|| {
                let (mut stream, block) = (listener.accept().expect("accept").0, vec![0; MIB]);
                (0..mebibytes).for_each(|_| stream.write_all(&block).expect("send"));
            });
            let connection = lab
                .outside()
                .dial(Tcp, frontend)
                .connect()
                .expect("connect");
            let mut stream = io::BufReader::with_capacity(MIB, connection.socket());
            let received = io::copy(&mut stream, &mut io::sink()).expect("receive");
            assert_eq!(received as usize, mebibytes * MIB);
        });
        (task_cpu_time(receiver) - before) * 1e3 * 1024.0 / mebibytes as f64
    })
}

fn listen(pod: &Host) -> TcpListener {
    let socket = pod
        .socket(Domain::IPV4, Type::STREAM, None)
        .expect("a socket");
    socket.bind(&pod.port(V4, TARGET).into()).expect("bind");
    socket.listen(1024).expect("listen");
    socket.into()
}
