mod decisions;
mod rivals;
mod writes;

use std::net::IpAddr;

use super::{
    objects::{Cluster, Family, Service},
    plan::Policy,
};
use crate::model::Name;

fn policy(pool: &str) -> Policy {
    Policy {
        pool: pool.split(',').map(|it| it.parse().unwrap()).collect(),
        class: None,
    }
}

fn name(text: &str) -> Name {
    Name::new("default", text)
}

fn addresses(text: &str) -> Vec<IpAddr> {
    let addresses = text.split_whitespace().map(|it| it.parse().unwrap());
    addresses.collect()
}

/// Adds an IPv4 LoadBalancer that is younger than all before it.
fn add<'a>(cluster: &'a mut Cluster, text: &str) -> &'a mut Service {
    let service = Service {
        uid: format!("uid of {text}"),
        version: "1".to_owned(),
        created: format!("{:05}", cluster.services.len()),
        is_load_balancer: true,
        families: vec![Family::V4],
        ..Service::default()
    };
    cluster.services.entry(name(text)).or_insert(service)
}
