//! A bound on a listener's open connections.

use std::{collections::VecDeque, time::Duration};

use tokio::task::AbortHandle;

const MAX_CONNECTIONS: usize = 64;
/// `accept` fails at once for as long as descriptors are short.
pub const ACCEPT_ERROR_PAUSE: Duration = Duration::from_millis(100);

/// At the limit the oldest connection makes way. Refusing the newest would let a few idle clients
/// lock out the kubelet's probe.
#[derive(Default)]
pub struct Connections(VecDeque<AbortHandle>);

impl Connections {
    pub fn spawn(&mut self, connection: impl Future<Output = ()> + Send + 'static) {
        self.0.retain(|task| !task.is_finished());
        if self.0.len() >= MAX_CONNECTIONS
            && let Some(oldest) = self.0.pop_front()
        {
            oldest.abort();
        }
        self.0.push_back(tokio::spawn(connection).abort_handle());
    }
}
