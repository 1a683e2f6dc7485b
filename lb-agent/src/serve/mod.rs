//! What the agent listens on: health ports, metrics and the admin socket.

pub mod admin;
mod connections;
pub mod health;
pub mod http;
pub mod metrics;
pub mod node_ports;
