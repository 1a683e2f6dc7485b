//! Sends probes. Applications see only those that their Service asks for.
//!
//! It has a thread to itself: a handshake that is not aborted within some 200 ms completes, and
//! the agent's main task may be busy for longer.

use std::{
    io::{self, ErrorKind},
    iter,
    os::fd::AsFd,
    time::{Duration, Instant},
};

use anyhow::Result;
use socket2::{Domain, Socket, Type};
use tokio::{
    io::{Interest, unix::AsyncFd},
    net::TcpStream,
    sync::mpsc,
    task::JoinSet,
    time::timeout_at,
};

use super::{Complaint, Outcome, Probe, check};
use crate::model::{Check, Protocol};

/// A time-out that fires later than this shows that we were not running. If the whole machine was
/// paused, the answer may still be on its way.
const STALL: Duration = Duration::from_millis(50);
const DNS_HEADER: usize = 12;
const DNS_RESPONSE: u8 = 0x80;

pub struct Prober {
    pub probes: mpsc::UnboundedSender<Probe>,
    /// Unbounded, like `probes`: the probe budget bounds both.
    pub outcomes: mpsc::UnboundedReceiver<Outcomes>,
}

/// Those that came at one time, which then wake the agent once.
pub type Outcomes = Vec<(Probe, Outcome)>;

pub fn spawn() -> Result<Prober> {
    let (probes, requests) = mpsc::unbounded_channel();
    let (results, outcomes) = mpsc::unbounded_channel();
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?;
    std::thread::Builder::new()
        .name("prober".into())
        .spawn(move || runtime.block_on(serve(requests, results)))?;
    Ok(Prober { probes, outcomes })
}

async fn serve(
    mut requests: mpsc::UnboundedReceiver<Probe>,
    results: mpsc::UnboundedSender<Outcomes>,
) {
    let mut running = JoinSet::new();
    loop {
        tokio::select! {
            probe = requests.recv() => {
                let Some(probe) = probe else { return };
                running.spawn(async move {
                    let outcome = run(&probe).await;
                    (probe, outcome)
                });
            }
            Some(first) = running.join_next() => {
                let done = iter::once(first).chain(iter::from_fn(|| running.try_join_next()));
                let _ = results.send(done.flatten().collect());
            }
        }
    }
}

async fn run(probe: &Probe) -> Outcome {
    let started = Instant::now();
    let result = match (&probe.check, started + probe.timeout) {
        (Some(check), deadline) => ask_application(probe, check, deadline).await,
        (None, deadline) => async { Attempt::start(probe)?.finish(deadline).await.map(Ok) }.await,
    };
    let elapsed = started.elapsed();
    // A default probe looks again after a stall, and so has its answer.
    let has_stalled = probe.check.is_some() && elapsed > probe.timeout + STALL;
    match result.map_err(|error| error.kind()) {
        Ok(Err(Complaint::NoAnswer)) | Err(ErrorKind::TimedOut) if has_stalled => {
            Outcome::Inconclusive
        }
        Ok(Err(complaint)) => Outcome::Rejected(complaint),
        Ok(Ok(())) => Outcome::Passed(elapsed.min(probe.timeout)),
        Err(ErrorKind::ConnectionRefused | ErrorKind::ConnectionReset) => {
            Outcome::Refused(elapsed.min(probe.timeout))
        }
        Err(
            ErrorKind::HostUnreachable
            | ErrorKind::NetworkUnreachable
            | ErrorKind::PermissionDenied,
        ) => Outcome::Unreachable,
        Err(ErrorKind::WouldBlock | ErrorKind::TimedOut) => Outcome::TimedOut,
        Err(_) => Outcome::Inconclusive,
    }
}

async fn ask_application(
    probe: &Probe,
    check: &Check,
    deadline: Instant,
) -> io::Result<Result<(), Complaint>> {
    let target = probe.target.socket_addr();
    let stream = timeout_at(deadline.into(), TcpStream::connect(target)).await??;
    let answer = timeout_at(deadline.into(), check::ask(stream, target, check)).await;
    Ok(answer.unwrap_or(Err(Complaint::NoAnswer)))
}

struct Attempt {
    socket: Socket,
    /// `None` for TCP.
    dns_id: Option<[u8; 2]>,
}

impl Attempt {
    fn start(probe: &Probe) -> io::Result<Self> {
        let target = probe.target.socket_addr();
        let is_tcp = probe.target.protocol == Protocol::Tcp;
        let kind = if is_tcp { Type::STREAM } else { Type::DGRAM };
        let socket = Socket::new(Domain::for_address(target), kind.nonblocking(), None)?;
        if is_tcp {
            // The kernel holds back the handshake's last ACK, and closing sends a reset instead.
            socket.set_tcp_quickack(false)?;
            socket.set_linger(Some(Duration::ZERO))?;
            return match socket.connect(&target.into()) {
                Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
                _ => Ok(Self {
                    socket,
                    dns_id: None,
                }),
            };
        }
        // A query without a question: servers answer it themselves, where any name might be sent
        // upstream and make the probe one of somebody else's resolver.
        let id = fastrand::u16(..).to_be_bytes();
        let mut query = [0; DNS_HEADER];
        query[..2].copy_from_slice(&id);
        socket.connect(&target.into())?;
        socket.send(&query)?;
        Ok(Self {
            socket,
            dns_id: Some(id),
        })
    }

    /// `WouldBlock` if there was no answer by the deadline.
    async fn finish(self, deadline: Instant) -> io::Result<()> {
        let interest = if self.dns_id.is_some() {
            Interest::READABLE
        } else {
            Interest::WRITABLE
        } | Interest::ERROR;
        // SAFETY: the descriptor is borrowed from a socket that outlives the registration.
        let ready = unsafe { AsyncFd::register_with_interest(self.socket.as_fd(), interest) }
            .map_err(io::Error::from)?;
        let wait_until = |deadline: Instant| {
            timeout_at(deadline.into(), ready.async_io(interest, |_| self.check()))
        };
        let mut answer = wait_until(deadline).await;
        if answer.is_err() && deadline.elapsed() > STALL {
            answer = wait_until(Instant::now() + STALL).await;
        }
        // After a time-out, look once more: the answer may have come while we were not running.
        answer.unwrap_or_else(|_| self.check())
    }

    fn check(&self) -> io::Result<()> {
        if let Some(error) = self.socket.take_error()? {
            return Err(error);
        }
        let Some(id) = self.dns_id else {
            return self
                .socket
                .peer_addr()
                .map(drop)
                .map_err(|_| ErrorKind::WouldBlock.into());
        };
        let mut reply = [0; DNS_HEADER];
        loop {
            let length = io::Read::read(&mut &self.socket, &mut reply)?;
            if length == DNS_HEADER && reply[..2] == id && reply[2] & DNS_RESPONSE != 0 {
                return Ok(());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpSocket;

    use super::*;
    use crate::{
        health::{Moment, probe::Subject},
        model::fixtures::{http_check, tcp},
    };

    #[tokio::test]
    async fn a_stall_during_the_handshake_of_an_application_probe_proves_nothing() {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
        let listener = socket.listen(0).unwrap();
        let address = listener.local_addr().unwrap();
        // This fills the accept queue, so the probe's handshake gets no answer.
        let _waiting = TcpStream::connect(address).await.unwrap();
        let target = tcp("127.0.0.1", address.port());
        let probe = Probe {
            subject: Subject::Backend(target),
            target,
            check: Some(http_check().into()),
            sent_at: Moment::START,
            timeout: STALL,
        };
        let stall = async { std::thread::sleep(4 * STALL) };
        let (outcome, ()) = tokio::join!(biased; run(&probe), stall);
        assert_eq!(outcome, Outcome::Inconclusive);
    }
}
