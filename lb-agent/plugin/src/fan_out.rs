//! Asking many nodes, a few at a time, and giving up on those that take too long.

use std::{num::NonZeroUsize, time::Duration};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use futures_util::{StreamExt, stream};
use humantime::format_duration;
use tokio::time::{Instant, timeout, timeout_at};

#[derive(Args)]
pub struct Limits {
    /// How many nodes to ask at once
    #[arg(long, global = true, value_name = "COUNT", default_value = "64")]
    parallel: NonZeroUsize,
    /// How long to wait for one node [default: 10s, or 40s for doctor]
    #[arg(long, alias = "request-timeout", global = true, value_name = "DURATION", value_parser = duration)]
    node_timeout: Option<Duration>,
    /// How long the whole command may take
    #[arg(long, global = true, value_name = "DURATION", default_value = "1m", value_parser = duration)]
    timeout: Duration,
}

fn duration(text: &str) -> Result<Duration, String> {
    let range = Duration::from_millis(1)..=Duration::from_secs(86_400);
    let duration = humantime::parse_duration(text).ok();
    (duration.filter(|duration| range.contains(duration)))
        .ok_or_else(|| "expected a duration from 1ms to 1day, such as 30s".to_owned())
}

impl Limits {
    /// When a command that starts now must end.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.timeout
    }

    /// Hands each request's index and result to `take`, exactly once and as soon as it is known.
    /// Each node has `patience`, unless `--node-timeout` is given.
    pub async fn run<T>(
        &self,
        deadline: Instant,
        patience: Duration,
        requests: impl Iterator<Item = (usize, impl Future<Output = Result<T>>)>,
        mut take: impl FnMut(usize, Result<T>),
    ) {
        let patience = self.node_timeout.unwrap_or(patience);
        let bounded = requests
            .map(async |(index, request)| (index, self.bound(deadline, patience, request).await));
        let mut results = stream::iter(bounded).buffer_unordered(self.parallel.get());
        while let Some((index, result)) = results.next().await {
            take(index, result);
        }
    }

    async fn bound<T>(
        &self,
        deadline: Instant,
        patience: Duration,
        request: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        let [whole, each] = [self.timeout, patience].map(format_duration);
        if Instant::now() >= deadline {
            bail!("it was not asked, as --timeout={whole} had passed");
        }
        timeout_at(deadline, timeout(patience, request))
            .await
            .map_err(|_| anyhow!("it had not answered when --timeout={whole} passed"))?
            .map_err(|_| anyhow!("it did not answer within {each}"))?
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, collections::BTreeMap, future::pending};

    use super::*;

    const SHORT: Duration = Duration::from_millis(200);
    const LONG: Duration = Duration::from_secs(60);

    /// Asks three nodes, of which the first never answers. Returns what each came to, and who
    /// was asked.
    async fn ask(
        parallel: usize,
        [node_timeout, timeout]: [Duration; 2],
    ) -> (Vec<String>, Vec<u8>) {
        let limits = Limits {
            parallel: parallel.try_into().unwrap(),
            node_timeout: Some(node_timeout),
            timeout,
        };
        let (asked, mut results) = (RefCell::new(Vec::new()), BTreeMap::new());
        let requests = (0..3).map(async |node| {
            asked.borrow_mut().push(node);
            if node == 0 {
                pending().await
            } else {
                Ok("yes".to_owned())
            }
        });
        let take = |index, result: Result<_>| {
            results.insert(index, result.unwrap_or_else(|error| error.to_string()));
        };
        limits
            .run(limits.deadline(), LONG, requests.enumerate(), take)
            .await;
        (results.into_values().collect(), asked.into_inner())
    }

    #[tokio::test]
    async fn a_silent_node_is_given_up_and_the_next_is_asked() {
        let (results, _) = ask(1, [SHORT, LONG]).await;
        assert_eq!(results, ["it did not answer within 200ms", "yes", "yes"]);
    }

    #[tokio::test]
    async fn a_silent_node_does_not_hold_up_the_others() {
        let (results, _) = ask(2, [LONG, SHORT]).await;
        let first = "it had not answered when --timeout=200ms passed";
        assert_eq!(results, [first, "yes", "yes"]);
    }

    /// A switch of the health mode must not reach a node that is reported as not asked.
    #[tokio::test]
    async fn nobody_is_asked_after_the_deadline() {
        let (results, asked) = ask(1, [LONG, SHORT]).await;
        let skipped = "it was not asked, as --timeout=200ms had passed";
        assert_eq!(results[1..], [skipped, skipped]);
        assert_eq!(asked, [0]);
    }
}
