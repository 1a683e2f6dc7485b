//! This build beside the last release, each on a node of its own in one lab. The figures are those
//! of `packet` and `scale`, and the two agents take turns.

use lb_tests::Family::V4;
use lb_tests::{Lab, Proxy, Source, Xdp};

use crate::Options;
use crate::crowd::Crowd;
use crate::farm::Farm;
use crate::figure::Figure;
use crate::measure::{interleave, memory, on_own_thread, pin_to_core};
use crate::packet::{FIRST_NEW_FLOW, Rig, TARGET_PORT};
use crate::programs::Flows;
use crate::shared::BLOCK;

pub fn run(options: &Options) -> Vec<Figure> {
    let mut figures = on_own_thread(|| packets(options));
    figures.extend(on_own_thread(|| scale(options)));
    figures
}

fn figure(name: &str, unit: &str, [ours, theirs]: [f64; 2]) -> Figure {
    Figure::new(format!("Beside the release: {name}"), unit, ours).beside("release", theirs)
}

fn packets(options: &Options) -> Vec<Figure> {
    let builder = Lab::builder().nodes(3).source(Source::Files);
    let lab = (builder.xdp(Xdp::Native).offload(false))
        .proxy_on(0, Proxy::None)
        .proxy_on(2, Proxy::released_with(&[]))
        .start();
    let farm = Farm::start(&lab, lab.node(0), [TARGET_PORT]);
    let (many, blocks) = options.size((100_000, 128), (2_000, 16));
    let mut rigs = [1, 2].map(|n| Rig::new(&lab, lab.node(n), &farm, options));
    rigs[0].establish(V4, many);
    rigs[1].shake_hands(V4, many);

    pin_to_core(0);
    let mut time = |flows: &mut dyn FnMut() -> Flows| {
        interleave(2 * options.runs(), |n| {
            let (rig, flows) = (&mut rigs[n], flows());
            lab.node(1 + n).enter(|| rig.time(V4, flows, blocks))
        })
    };
    let mut figures = Vec::from([1, many].map(|count| {
        let times = time(&mut || Flows::Among { first: 0, count });
        figure(&format!("XDP, established, {count} flows"), "ns", times)
    }));
    let mut next_flow = FIRST_NEW_FLOW;
    let times = time(&mut || {
        next_flow += blocks * BLOCK + 1;
        Flows::NewFrom(next_flow)
    });
    figures.push(figure("XDP, new flow", "ns", times));
    figures
}

fn scale(options: &Options) -> Vec<Figure> {
    let services = options.size(10_000, 300);
    let crowd = Crowd::start(2, services);
    let nodes = crowd.client_nodes();
    nodes[1].start_proxy(Proxy::released_with(&[]));
    nodes[1].wait_for_proxy();

    let starts = interleave(options.runs(), |n| crowd.start_afresh(n));
    let writes = crowd.time_writes(2 * options.runs());
    let size = |field| [0, 1].map(|n| memory(&nodes[n].proxy(), field));
    let rows = [
        ("start to serving", "s", starts),
        ("write to traffic", "ms", writes),
        ("resident memory", "MiB", size("VmRSS")),
        ("peak memory", "MiB", size("VmHWM")),
    ];
    rows.map(|(name, unit, both)| figure(&format!("{services} Services: {name}"), unit, both))
        .into()
}
