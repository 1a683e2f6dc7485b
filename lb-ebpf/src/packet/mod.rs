//! Access to what a program is handed: a packet or a socket address. Raw pointers stay in here.

pub mod access;
pub mod skb;
pub mod socket;
pub mod xdp;
