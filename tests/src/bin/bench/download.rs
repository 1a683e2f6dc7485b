//! The CPU time that an entry node spends on each byte of a download from another node's backend.
//!
//! One kernel thread serves the entry node's uplink, and its time is what counts. The switch's port
//! has a thread of its own, so that what follows a frame's departure does not. Each proxy has its own
//! entry node, and they take turns with one IPv4 connection. Veths have no hardware to cut and join
//! segments, so a real card lies between the two cases: frames of 1,500 bytes, and aggregates of 64 KiB.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::thread;

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Host, Lab, Proxy, SETTLE, eventually};
use socket2::{Domain, Type};

use crate::Options;
use crate::figure::Bound::AtLeast;
use crate::figure::Figure;
use crate::lane::receive_on_own_thread;
use crate::measure::{interleave, on_own_thread, task_cpu_time};

const TARGET: u16 = 8080;
const MIB: usize = 1 << 20;

pub fn run(options: &Options) -> Vec<Figure> {
    let cases = [("1,500-byte frames", false), ("64 KiB aggregates", true)];
    let figures = cases.map(|(case, offload)| {
        let [ours, kube_proxy] = on_own_thread(|| measure(offload, options));
        let name = format!("Download in {case}: entry node's CPU");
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

fn measure(offload: bool, options: &Options) -> [f64; 2] {
    let direct = Proxy::holdfast_with(&["--direct-return"]);
    let builder = Lab::builder().offload(offload).proxy(direct);
    let lab = builder.proxy_on(2, Proxy::Nftables).start();
    let pod = lab.node(0).pod("files");
    let server = pod.serve(TARGET + 1);
    let entries = [1, 2].map(|index| {
        let (node, addresses) = (lab.node(index), lab.node(index).virtual_ips());
        let service = lab.service(&format!("files-{index}")).port(Tcp, 80, TARGET);
        let service = service.port(Tcp, 81, TARGET + 1).load_balancer(addresses);
        lab.apply(&service.slices([&pod]));
        lab.apply(&service);
        eventually("the Service takes its usual path", SETTLE, || {
            let answer = lab.outside().ask(Tcp, (addresses.v4, 81).into());
            answer
                .is_ok_and(|it| (it.peer.ip() == lab.outside().address(V4)) == node.runs_holdfast())
        });
        // Without the second, a veth passes its ring by for a frame that its sender could cut.
        let features = "gro on rx-udp-gro-forwarding on";
        node.run(&format!("ethtool -K eth0 {features}"));
        lab.router()
            .run(&format!("ethtool -K {} {features}", node.name()));
        receive_on_own_thread(lab.router(), node.name());
        (
            SocketAddr::from((addresses.v4, 80)),
            receive_on_own_thread(node, "eth0"),
        )
    });
    server.stop();

    let (listener, mebibytes) = (listen(&pod), options.size(256, 16));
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
            let mut stream = io::BufReader::with_capacity(MIB, connection.socket()).take(u64::MAX);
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
