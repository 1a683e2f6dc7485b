//! Prometheus metrics. By default no label takes its values from the cluster, so they are bounded.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::atomic::{AtomicU64, Ordering},
};

use hyper::StatusCode;
use lb_common::Usage;
use prometheus_client::{
    encoding::prometheus_text,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::sync::{mpsc, oneshot};

use super::http;
use crate::model::Name;

const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// A metric with one label.
pub struct Labelled<M> {
    label: &'static str,
    family: Family<[(&'static str, String); 1], M>,
}

impl<M: Default + Clone> Labelled<M> {
    pub fn with(&self, value: &str) -> M {
        self.family
            .get_or_create(&[(self.label, value.to_owned())])
            .clone()
    }
}

/// For a counter whose total is kept elsewhere.
pub fn set_total(counter: &Counter, total: u64) {
    counter.inner().store(total, Ordering::Relaxed);
}

/// Declares each metric once: its field, which is also its name, its type and its help.
macro_rules! metrics {
    ($($name:ident: $kind:ty $([$label:literal])? = $help:literal,)+) => {
        pub struct Metrics {
            registry: Registry,
            $(pub $name: $kind,)+
        }

        impl Default for Metrics {
            fn default() -> Self {
                let mut registry = Registry::with_prefix("holdfast");
                $(let $name = metrics!(@register registry, $name, $kind, $help $(, $label)?);)+
                Self { registry, $($name,)+ }
            }
        }
    };
    (@register $registry:ident, $name:ident, $kind:ty, $help:literal) => {{
        let metric = <$kind as Unlabelled>::create();
        $registry.register(stringify!($name), $help, metric.clone());
        metric
    }};
    (@register $registry:ident, $name:ident, $kind:ty, $help:literal, $label:literal) => {{
        let metric: $kind = Labelled { label: $label, family: Family::default() };
        $registry.register(stringify!($name), $help, metric.family.clone());
        metric
    }};
}

trait Unlabelled {
    fn create() -> Self;
}

impl Unlabelled for Counter {
    fn create() -> Self {
        Self::default()
    }
}

impl<N, A: Default> Unlabelled for Gauge<N, A> {
    fn create() -> Self {
        Self::default()
    }
}

impl Unlabelled for Histogram {
    /// From 0.1 ms to 26 s.
    fn create() -> Self {
        Self::new(exponential_buckets(0.0001, 4.0, 10))
    }
}

metrics! {
    build_info: Labelled<Gauge> ["version"] = "Always 1",
    ready: Gauge = "Whether the maps hold a complete set of Services and the hooks are in place",
    health_mode: Labelled<Gauge> ["mode"] = "1 for the mode that health is in",

    source_staleness_seconds: Gauge<f64, AtomicU64> = "Time since the apiserver or the manifests last proved current, or since the start. For an apiserver it is that of the worst watch",
    source_connected: Gauge = "Whether an apiserver answers, be it with refusals, or the manifests can be read",
    source_errors: Counter = "Failed attempts to follow the apiserver or to read the manifests",
    malformed_objects: Counter = "Warnings about objects that were skipped, wholly or in part",
    sync_duration_seconds: Histogram = "Time to apply a full list of Services to the maps",
    programming_duration_seconds: Histogram = "Time from receiving a change to having it in the maps",
    snapshot_errors: Counter = "Failed attempts to save the snapshot",

    services: Gauge = "Services that this node proxies",
    unsupported_ports: Gauge = "Service ports that are not served because their protocol is unsupported, which is none",
    conflicts: Gauge = "Claims to a frontend that lost to another Service's",
    overflowing_frontends: Gauge = "Frontends that do not fit the maps",
    fail_open_frontends: Gauge = "Frontends whose backends are all evicted, and so all in use",

    backends: Labelled<Gauge> ["state"] = "Backends that health judges",
    answering_nodes: Gauge = "Nodes that answered this one's last probe",
    silent_nodes: Gauge = "Nodes that have stopped answering this one",
    evictions: Labelled<Counter> ["reason"] = "Verdicts that evicted a backend, or would have in observe mode",
    dead_backends: Gauge = "Evicted backends that have been silent for so long that their sessions have moved",
    deaths: Counter = "Verdicts that declared a backend dead",
    failing_checks: Gauge = "Addresses that fail a Service's application probe",
    unprobeable_nodes: Gauge = "Nodes that do not answer this one's probes, and are not taken for silent",
    restorations: Counter = "Verdicts that brought an evicted backend back",
    probes: Labelled<Counter> ["outcome"] = "Probes of backends and nodes",

    packets: Labelled<Counter> ["path"] = "Packets translated",
    flows: Labelled<Counter> ["decision"] = "New flows to a Service, and UDP flows moved to another backend",
    retries: Counter = "Connections that the kernel started over",
    resets: Counter = "Connections to a dead backend that the kernel reset",
    drops: Labelled<Counter> ["reason"] = "Packets dropped and socket calls denied",
    port_clashes: Counter = "Flows given another source port because their own was taken",
    flow_table_full: Counter = "Attempts to store an established flow that found the table full",
    waiting_flows_evicted: Counter = "Young flows that had to make way while they awaited a packet",

    peers: Labelled<Gauge> ["presence"] = "Other nodes on the segment, where direct return or announcement is in use",
    owner_searches: Labelled<Counter> ["outcome"] = "Flows under direct return whose owner was unknown or had died",
    rejected_messages: Labelled<Counter> ["reason"] = "Datagrams on the peers' port that were ignored",

    announced_addresses: Labelled<Gauge> ["state"] = "Addresses that --announce covers, by who holds them",
    takeovers: Labelled<Counter> ["reason"] = "Times that this node began to hold an address",
    contested_addresses: Gauge = "Addresses that this node holds and another host also answers for",
    duplicate_holders: Counter = "Times that another host was found to answer for an address that this node held",
    watched_holders: Gauge = "Nodes that this one probes, to take over their addresses",

    map_entries: Labelled<Gauge> ["map"] = "Entries in a map",
    map_capacity: Labelled<Gauge> ["map"] = "Entries that a map can hold",
    repairs: Labelled<Counter> ["kind"] = "Map entries, links and pins that the audit put right",
    tc_interfaces: Labelled<Gauge> ["mode"] = "Interfaces by how the TC programs are attached",
    xdp_interfaces: Labelled<Gauge> ["mode"] = "Interfaces by how the XDP program is attached",
}

impl Metrics {
    pub fn encode(&self) -> String {
        encode(&self.registry)
    }
}

/// One series for each address that this node holds under `--announce`.
pub fn encode_held(addresses: impl Iterator<Item = IpAddr>) -> String {
    let mut addresses = addresses.peekable();
    if addresses.peek().is_none() {
        return String::new();
    }
    let family = Family::<[(&str, String); 1], Gauge>::default();
    for address in addresses {
        let labels = [("address", address.to_string())];
        family.get_or_create(&labels).set(1);
    }
    let mut registry = Registry::with_prefix("holdfast");
    registry.register(
        "address_held",
        "1 on the node that holds an address",
        family,
    );
    encode(&registry)
}

/// The series of `--service-metrics`.
pub fn encode_usage(services: &BTreeMap<Name, Usage>) -> String {
    let mut registry = Registry::with_prefix("holdfast");
    let [packets, bytes] = [
        ("service_packets", "Packets from pods and from outside"),
        ("service_bytes", "Their IP payload"),
    ]
    .map(|(name, help)| {
        let family = Family::<[(&str, String); 2], Counter>::default();
        registry.register(name, help, family.clone());
        family
    });
    for (service, usage) in services {
        for (index, direction) in ["request", "reply"].into_iter().enumerate() {
            let labels = [
                ("service", service.to_string()),
                ("direction", direction.to_owned()),
            ];
            packets.get_or_create(&labels).inc_by(usage.packets[index]);
            bytes.get_or_create(&labels).inc_by(usage.bytes[index]);
        }
    }
    if services.is_empty() {
        String::new()
    } else {
        encode(&registry)
    }
}

fn encode(registry: &Registry) -> String {
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_text::encode(&mut text, registry);
    text
}

/// Gauges are read when they are scraped, so each scrape asks the agent through `scrapes`.
pub fn spawn(address: SocketAddr, scrapes: mpsc::Sender<oneshot::Sender<String>>) {
    tokio::spawn(http::serve(
        "metrics".to_owned(),
        address,
        http::Binding::LikeGo,
        move |path| {
            let (path, scrapes) = (path.to_owned(), scrapes.clone());
            async move {
                match path.as_str() {
                    "/proxyMode" => {
                        http::response(StatusCode::OK, http::TEXT, "holdfast".to_owned())
                    }
                    "/healthz" => http::response(StatusCode::OK, http::TEXT, "ok".to_owned()),
                    "/metrics" => {
                        let (sender, text) = oneshot::channel();
                        let _ = scrapes.send(sender).await;
                        let text = text.await;
                        http::response(
                            http::health_status(text.is_ok()),
                            CONTENT_TYPE,
                            text.unwrap_or_default(),
                        )
                    }
                    _ => http::not_found(),
                }
            }
        },
    ));
}
