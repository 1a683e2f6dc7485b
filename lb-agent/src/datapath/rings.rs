//! The ring buffers, through which the programs send signals, inquiries, traces and logs.

use std::{net::SocketAddr, os::fd::AsRawFd};

use anyhow::Result;
use aya::{
    Ebpf,
    maps::{MapData, RingBuf},
};
use bytemuck::Pod;
use lb_common::{Inquiry, Trace, maps};
use tokio::io::{Interest, unix::AsyncFd};

use super::{
    counters::{COUNTERS, Tally},
    encode,
    maps::Maps,
};
use crate::model::{Backend, SocketAddress};

/// One decision of the programs about a flow.
pub struct Decision {
    pub name: &'static str,
    pub is_drop: bool,
    /// `None` for the node's own sockets.
    pub client: Option<SocketAddr>,
    pub original_destination: SocketAddress,
    pub backend: Option<Backend>,
}

/// The ring buffers.
pub struct Rings {
    pub signals: Signals,
    pub trace: Traces,
}

pub struct Signals(AsyncFd<RingBuf<MapData>>);
pub struct Traces(AsyncFd<RingBuf<MapData>>);

impl Rings {
    pub(super) fn open(maps: &Maps, ebpf: &mut Ebpf) -> Result<Self> {
        let mut logger = register(aya_log::EbpfLogger::init(ebpf)?)?;
        tokio::spawn(async move {
            while let Ok(mut ready) = logger.readable_mut().await {
                ready.get_inner_mut().flush();
                ready.clear_ready();
            }
        });
        let ring = |map: aya::maps::Map| register(RingBuf::try_from(map)?);
        Ok(Self {
            signals: Signals(ring(maps.aya(maps::SIGNALS)?)?),
            trace: Traces(ring(maps.aya(maps::TRACE)?)?),
        })
    }
}

pub(super) fn register<T: AsRawFd>(ring: T) -> Result<AsyncFd<T>> {
    // SAFETY: aya's ring buffers own their descriptor and never change it.
    Ok(
        unsafe { AsyncFd::register_with_interest(ring, Interest::READABLE) }
            .map_err(std::io::Error::from)?,
    )
}

impl Signals {
    /// The backends that the programs want looked at.
    pub async fn next(&mut self) -> impl Iterator<Item = Backend> + use<> {
        drain(&mut self.0)
            .await
            .into_iter()
            .map(|backend| encode::socket_address(&backend))
    }
}

pub struct Inquiries(AsyncFd<RingBuf<MapData>>);

impl Inquiries {
    pub(super) fn open(maps: &Maps) -> Result<Self> {
        register(RingBuf::try_from(maps.aya(maps::INQUIRIES)?)?).map(Self)
    }

    /// Packets of flows that another node may own.
    pub async fn next(&mut self) -> Vec<Inquiry> {
        drain(&mut self.0).await
    }
}

impl Traces {
    pub async fn next(&mut self) -> impl Iterator<Item = Decision> + use<> {
        drain(&mut self.0)
            .await
            .into_iter()
            .filter_map(|trace: Trace| {
                let (_, tally, name) = COUNTERS
                    .iter()
                    .find(|(counter, ..)| *counter as u16 == trace.decision)?;
                let client = SocketAddr::new(trace.caller.client.into(), trace.client_port);
                Some(Decision {
                    name,
                    is_drop: *tally == Tally::Drops,
                    client: Some(client).filter(|client| !client.ip().is_unspecified()),
                    original_destination: encode::socket_address(&trace.caller.dialled),
                    backend: (trace.backend.port != 0)
                        .then(|| encode::socket_address(&trace.backend)),
                })
            })
    }
}

/// Waits for records and takes them, but not so many that a busy ring starves other work.
async fn drain<T: Pod>(ring: &mut AsyncFd<RingBuf<MapData>>) -> Vec<T> {
    const MAX_RECORDS: usize = 1024;
    let Ok(mut ready) = ring.readable_mut().await else {
        return std::future::pending().await;
    };
    let mut records = Vec::new();
    for _ in 0..MAX_RECORDS {
        let Some(record) = ready
            .get_inner_mut()
            .next()
            .map(|bytes| bytemuck::try_pod_read_unaligned::<T>(&bytes).ok())
        else {
            ready.clear_ready();
            break;
        };
        records.extend(record);
    }
    records
}
