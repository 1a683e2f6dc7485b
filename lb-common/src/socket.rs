//! What the socket hooks remember, so that the node's processes see the address they dialled.

use bytemuck::{Pod, Zeroable};

use crate::{Backend, FrontendKey, L4Address};

/// Value of `lb_connected`, keyed by socket cookie.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Connection {
    pub dialled: L4Address,
    pub frontend: FrontendKey,
    pub backend: Backend,
}

/// Key of `lb_datagrams`, for unconnected UDP sockets: the value is the backend for a dialled
/// `peer`, or the dialled address for a backend.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct DatagramKey {
    pub cookie: u64,
    pub peer: L4Address,
    pub peer_is_backend: u32,
}
