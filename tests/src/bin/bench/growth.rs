//! How Holdfast's costs grow when its input grows tenfold. The objects come from files.
//!
//! - *Start to serving* and *resident memory* are as in `scale`, at 10,000 and 100,000 Services.
//! - *One change*: the CPU time of the agent from writing a Service's new endpoint until that
//!   answers, which leaves out the wait for the file to be noticed. The changes come once the agent
//!   is idle, and the median leaves out the snapshots, which are paced by their cost.
//! - *Rolling update*: one Service of 500 or 5,000 endpoints has its slices of 100 replaced one
//!   after the other, each once the last is in the maps. The figure is the CPU time of the agent,
//!   as the median of runs in which the two sizes take turns.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use lb_tests::Family::V4;
use lb_tests::Protocol::Tcp;
use lb_tests::{Lab, Object, Pod, Proxy, SETTLE, Source, eventually};

use crate::farm::Farm;
use crate::figure::Bound::AtMost;
use crate::figure::Figure;
use crate::maps::{Slots, is_backend};
use crate::measure::{
    await_answer, await_quiet, await_that, cpu_time, interleave, median, memory, on_own_thread,
    serving_after,
};
use crate::packet::TARGET_PORT;
use crate::{Options, catalogue, crowd};

const FACTOR: usize = 10;
/// A cost that does not grow still varies, and suffers from colder caches.
const FLAT: f64 = 2.0;
/// Probes and audits cover every endpoint for as long as the update lasts.
const ROLLING_UPDATE: f64 = 11.0;
/// Longer than a snapshot takes, so that one spoils at most one sample.
const CHANGE_GAP: Duration = Duration::from_millis(300);
const SERVICES_A_FILE: usize = 1000;
const ENDPOINTS_A_SLICE: usize = 100;

/// A farm, and a node with a pod and no proxy yet.
struct Stage {
    client: Pod,
    farm: Farm,
    lab: Lab,
}

pub fn run(options: &Options) -> Vec<Figure> {
    let (services, endpoints) = options.size((10_000, 500), (200, 100));
    let sizes = |base| [base, FACTOR * base];
    let clusters = sizes(services).map(|count| on_own_thread(|| cluster(count, options.runs())));

    let mut memories = [Vec::new(), Vec::new()];
    let roll_cpu = interleave(options.runs(), |size| {
        let [cpu, memory] = on_own_thread(|| roll(sizes(endpoints)[size]));
        memories[size].push(memory);
        cpu
    });
    let roll_memory = memories.map(median);

    let linear = FACTOR as f64;
    let of_cluster = |n: usize| (services, "Services", clusters.map(|figures| figures[n]));
    let of_roll = |figures| (endpoints, "endpoints", figures);
    let rows = [
        ("start to serving", "s", of_cluster(0), linear),
        ("resident memory", "MiB", of_cluster(1), linear),
        ("CPU time of one change", "ms", of_cluster(2), FLAT),
        (
            "CPU time of a rolling update",
            "ms",
            of_roll(roll_cpu),
            ROLLING_UPDATE,
        ),
        ("resident memory", "MiB", of_roll(roll_memory), linear),
    ];
    let figures = rows.map(|(name, unit, (base, things, [small, large]), most)| {
        let name = format!("{} {things}: {name}", FACTOR * base);
        [
            Figure::new(&name, unit, large).beside(&format!("at {base}:"), small),
            Figure::new(format!("{name}, over that of {base}"), "x", large / small)
                .must(AtMost(most)),
        ]
    });
    figures.into_iter().flatten().collect()
}

/// Start to serving, resident memory and the CPU time of one change.
fn cluster(services: usize, runs: usize) -> [f64; 3] {
    let Stage { client, farm, lab } = &Stage::new(catalogue::target_port(services));
    let node = lab.node(1);
    let folder = node.agent().state_dir().with_file_name("catalogue");
    fs::create_dir_all(&folder).expect("make a folder");
    for first in (0..services).step_by(SERVICES_A_FILE) {
        let items: Vec<_> = (first..services.min(first + SERVICES_A_FILE))
            .flat_map(|n| {
                [
                    catalogue::service(n),
                    catalogue::slice(n, lab.node(0).name()),
                ]
            })
            .collect();
        let list = format!(
            r#"{{"apiVersion":"v1","kind":"List","items":[{}]}}"#,
            items.join(",")
        );
        fs::write(folder.join(format!("{first}.json")), list).expect("write manifests");
    }
    let moving = lab.service("moving").port(Tcp, 80, TARGET_PORT);
    lab.apply(&moving);

    let source = format!("--from-file={}", folder.display());
    let start = Instant::now();
    node.start_proxy(Proxy::holdfast_with(&[&source, "--max-frontends=131072"]));
    let serving = serving_after(start, client, &crowd::sample(services));
    node.wait_for_proxy();

    let snapshot = node.agent().state_dir().join("snapshot");
    eventually("the snapshot is saved", SETTLE, || snapshot.exists());
    await_quiet(node);

    let spent = || cpu_time(&node.proxy());
    let changes = (0..runs).map(|backend| {
        thread::sleep(CHANGE_GAP);
        let (before, name) = (spent(), Farm::addresses(backend).v4.to_string());
        lab.apply(&moving.slices([farm.endpoint(backend)]).manifests()[0]);
        await_answer(client, moving.cluster_ip(V4, 80), |server| server == name);
        (spent() - before) * 1e3
    });
    let change = median(changes);
    [serving, memory(&node.proxy(), "VmRSS"), change]
}

/// The CPU time of a rolling update, and resident memory after it.
fn roll(endpoints: usize) -> [f64; 2] {
    let Stage { client, farm, lab } = &Stage::new(TARGET_PORT);
    let node = lab.node(1);
    let service = lab.service("large").port(Tcp, 80, TARGET_PORT);
    let write_slice = |place: usize, first: usize| {
        let members = (first..first + ENDPOINTS_A_SLICE).map(|n| farm.endpoint(n));
        lab.apply(
            &service
                .slices(members)
                .suffix(&place.to_string())
                .manifests()[0],
        );
    };
    let places = || (0..endpoints).step_by(ENDPOINTS_A_SLICE);
    places().for_each(|place| write_slice(place, place));
    lab.apply(&service);
    node.start_proxy(Proxy::holdfast());
    node.wait_for_proxy();
    await_quiet(node);

    let before = cpu_time(&node.proxy());
    for place in places() {
        write_slice(place, endpoints + place);
        // Reading every slot would stretch the update, and so add to the agent's periodic work.
        let last_replaced = backend(place + ENDPOINTS_A_SLICE - 1);
        await_that("the slice is in the maps", |_| {
            !is_backend(node, last_replaced)
        });
    }
    let used = cpu_time(&node.proxy()) - before;
    let in_slots: BTreeSet<_> = Slots::of(node).backends().collect();
    assert!(in_slots == (endpoints..2 * endpoints).map(backend).collect());
    await_answer(client, service.cluster_ip(V4, 80), |_| true);
    [used * 1e3, memory(&node.proxy(), "VmRSS")]
}

fn backend(number: usize) -> SocketAddr {
    (Farm::addresses(number).v4, TARGET_PORT).into()
}

impl Stage {
    fn new(last_port: u16) -> Self {
        let builder = Lab::builder().nodes(2).source(Source::Files);
        let lab = builder.proxy(Proxy::None).start();
        Self {
            client: lab.node(1).pod("client"),
            farm: Farm::start(&lab, lab.node(0), TARGET_PORT..=last_port),
            lab,
        }
    }
}
