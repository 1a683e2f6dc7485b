//! Background traffic that records what became of each attempt.

use std::collections::BTreeSet;
use std::ops::RangeBounds;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, ScopedJoinHandle};
use std::time::{Duration, Instant};

use super::Failure;

/// A load that is never stopped ends by itself after this long.
const LONGEST_RUN: Duration = Duration::from_secs(180);
/// On a machine that cannot keep up, threads would otherwise pile up until the process dies.
const MOST_UNDER_WAY: usize = 200;

/// One request.
#[derive(Clone, Debug)]
pub struct Attempt {
    pub started: Instant,
    pub took: Duration,
    /// The name of the server that answered.
    pub outcome: Result<String, Failure>,
}

/// Requests at a steady rate. Each has its own thread, so a slow one delays no other.
pub struct Load {
    attempts: Arc<Mutex<Vec<Attempt>>>,
    running: Option<(Sender<()>, JoinHandle<()>)>,
}

impl Load {
    /// Calls `request` with 0, 1, 2 and so on, once every `interval`. A turn is left out while
    /// 200 attempts are under way.
    pub fn start(
        interval: Duration,
        request: impl Fn(usize) -> Result<String, Failure> + Send + Sync + 'static,
    ) -> Self {
        let attempts = Arc::new(Mutex::new(Vec::new()));
        let record = Arc::clone(&attempts);
        let attempt = move |number| {
            let started = Instant::now();
            let outcome = request(number);
            let attempt = Attempt {
                started,
                took: started.elapsed(),
                outcome,
            };
            record.lock().expect("not poisoned").push(attempt);
        };

        let (stop, stopped) = mpsc::channel();
        let pacer = thread::spawn(move || {
            let (start, attempt) = (Instant::now(), &attempt);
            let schedule = (1..)
                .map(|n| interval * n)
                .take_while(|&due| due < LONGEST_RUN);
            thread::scope(|scope| {
                let mut under_way = Vec::new();
                for (number, next) in schedule.enumerate() {
                    under_way.retain(|thread: &ScopedJoinHandle<()>| !thread.is_finished());
                    if under_way.len() < MOST_UNDER_WAY {
                        under_way.push(scope.spawn(move || attempt(number)));
                    }
                    let pause = next.saturating_sub(start.elapsed());
                    if stopped.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                        break;
                    }
                }
            });
        });
        Self {
            attempts,
            running: Some((stop, pacer)),
        }
    }

    /// The attempts that have ended so far.
    pub fn timeline(&self) -> Timeline {
        let mut attempts = self.attempts.lock().expect("not poisoned").clone();
        attempts.sort_by_key(|attempt| attempt.started);
        Timeline(attempts)
    }

    /// Starts no more attempts and waits for those under way.
    pub fn stop(mut self) -> Timeline {
        self.finish().expect("no request panicked");
        self.timeline()
    }

    fn finish(&mut self) -> thread::Result<()> {
        self.running.take().map_or(Ok(()), |(stop, pacer)| {
            drop(stop);
            pacer.join()
        })
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        // A request that panicked has reported itself.
        let _ = self.finish();
    }
}

/// Attempts, in the order in which they started.
#[derive(Clone, Debug)]
pub struct Timeline(Vec<Attempt>);

impl Timeline {
    pub fn attempts(&self) -> &[Attempt] {
        &self.0
    }

    /// The attempts that started in a period.
    pub fn during(&self, period: impl RangeBounds<Instant>) -> Self {
        Self(
            self.0
                .iter()
                .filter(|attempt| period.contains(&attempt.started))
                .cloned()
                .collect(),
        )
    }

    pub fn failures(&self) -> Vec<&Attempt> {
        self.0
            .iter()
            .filter(|attempt| attempt.outcome.is_err())
            .collect()
    }

    /// The names of the servers that answered.
    pub fn servers(&self) -> BTreeSet<&str> {
        self.0
            .iter()
            .filter_map(|attempt| attempt.outcome.as_deref().ok())
            .collect()
    }
}
