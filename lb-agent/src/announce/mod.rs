//! Answering ARP and NDP for load-balancer addresses, each from one node.

mod offer;

pub use self::offer::Offer;
