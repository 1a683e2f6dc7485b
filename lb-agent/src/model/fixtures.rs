//! Short ways to write objects in tests.

use std::net::IpAddr;

use super::{
    Backend, Check, CheckKind, Endpoint, Name, Protocol, Service, ServicePort, Slice, SlicePort,
};

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

pub fn name(name: &str) -> Name {
    Name::new("default", name)
}

pub fn tcp(address: &str, port: u16) -> Backend {
    Backend::new(ip(address), port, Protocol::Tcp)
}

pub fn udp(address: &str, port: u16) -> Backend {
    Backend::new(ip(address), port, Protocol::Udp)
}

/// An application probe that wants a 200 from `/`.
pub fn http_check() -> Check {
    Check {
        kind: CheckKind::Http,
        port: None,
        path: "/".into(),
        host: None,
        statuses: [(200, 200)].into(),
    }
}

/// A ClusterIP Service on TCP port 80.
pub fn service(service: &str, cluster_ip: &str) -> Service {
    Service {
        name: name(service),
        created: 0,
        cluster_ips: [ip(cluster_ip)].into(),
        ports: [ServicePort {
            name: "".into(),
            protocol: Protocol::Tcp,
            port: 80,
            node_port: None,
        }]
        .into(),
        external_ips: [].into(),
        load_balancer_ips: [].into(),
        load_balancer_class: None,
        source_ranges: [].into(),
        internal_local: false,
        external_local: false,
        affinity_seconds: None,
        health_check_node_port: None,
        health_off: false,
        resets_off: false,
        direct_return: None,
        check: None,
    }
}

/// A ready pod.
pub fn endpoint(address: &str, node: &str) -> Endpoint {
    Endpoint {
        address: ip(address),
        node: Some(node.into()),
        ready: true,
        serving: true,
        terminating: false,
        is_pod: true,
        hints: None,
    }
}

/// A slice on TCP port 8080, named like its Service.
pub fn slice(service: &str, endpoints: impl IntoIterator<Item = Endpoint>) -> Slice {
    Slice {
        name: name(service),
        service: name(service),
        ports: [SlicePort {
            name: "".into(),
            protocol: Protocol::Tcp,
            port: 8080,
        }]
        .into(),
        endpoints: endpoints.into_iter().collect(),
    }
}

/// Settings for property tests that give the same cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
