//! Running `lb_sweep`, which moves young flows to the hash maps. Only a program can do that safely
//! beside other CPUs, as it takes atomic operations.

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
};

use lb_common::young::{SWEEP_SLOTS, SweepRequest, WAYS};

use crate::datapath::sys;

const ETHERNET_HEADER: usize = 14;

pub struct Sweeper {
    pub program: OwnedFd,
    pub buckets: u32,
}

impl Sweeper {
    pub fn slots(&self) -> u32 {
        self.buckets * WAYS as u32
    }

    /// Moves the flows that have lasted, or with `moves_all` every one that has not closed. Returns
    /// how many unfinished flows are left, in IPv4 and in IPv6.
    pub fn run(&self, moves_all: bool) -> io::Result<[usize; 2]> {
        let mut left = [0; 2];
        let mut frame = [0; ETHERNET_HEADER + size_of::<SweepRequest>()];
        for (is_v6, left) in (0..).zip(&mut left) {
            for first_slot in (0..self.slots()).step_by(SWEEP_SLOTS as usize) {
                frame[ETHERNET_HEADER..].copy_from_slice(bytemuck::bytes_of(&SweepRequest {
                    first_slot,
                    is_v6,
                    moves_all: moves_all.into(),
                }));
                *left += sys::run_program(self.program.as_fd(), &frame)? as usize;
            }
        }
        Ok(left)
    }
}
