//! The traffic that a fault must not disturb.

use std::time::{Duration, Instant};

use lb_tests::Protocol::Tcp;
use lb_tests::{Answer, Connection, Failure, Load, SETTLE, eventually};

use crate::world::World;

const LASTING: usize = 100;
const INTERVAL: Duration = Duration::from_millis(20);

/// Connections to `web` from every kind of client: a hundred that last, and a stream of new ones.
pub struct Traffic {
    lasting: Vec<(Connection, Answer)>,
    fresh: Load,
    paths: usize,
}

impl World {
    pub fn traffic(&self) -> Traffic {
        let paths = self.paths(&self.web);
        let lasting = paths.iter().cycle().take(LASTING).map(|(host, to)| {
            let connection = host.dial(Tcp, *to).connect().unwrap();
            let answer = connection.ask().unwrap();
            (connection, answer)
        });
        Traffic {
            lasting: lasting.collect(),
            paths: paths.len(),
            fresh: Load::start(INTERVAL, move |number| {
                let (host, to) = &paths[number % paths.len()];
                let server = host.ask(Tcp, *to).map(|answer| answer.server);
                server.map_err(|failure| {
                    Failure::Other(format!("{} to {to}: {failure:?}", host.name()))
                })
            }),
        }
    }
}

impl Traffic {
    /// Each lasting connection still has its server, and that still sees the same peer.
    #[track_caller]
    pub fn assert_unbroken(&self) {
        for (connection, answer) in &self.lasting {
            assert_eq!(connection.ask().as_ref(), Ok(answer), "{connection:?}");
        }
    }

    /// Goes on for one more connection on each path, and checks that none at all has failed.
    #[track_caller]
    pub fn finish(self) {
        let now = Instant::now();
        eventually("every path is tried again", SETTLE, || {
            self.fresh.timeline().during(now..).attempts().len() >= self.paths
        });
        self.assert_unbroken();
        let timeline = self.fresh.stop();
        let (failures, all) = (timeline.failures(), timeline.attempts().len());
        assert!(
            failures.is_empty(),
            "{} of {all} connections failed: {failures:?}",
            failures.len()
        );
    }
}
