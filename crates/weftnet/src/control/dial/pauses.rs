//! A deadline that leaves out this program's own pauses, which are not its peer's fault.

use std::pin::pin;
use std::time::Duration;

use tokio::time::timeout;

/// A pause uses up one part at most, so the peer has the other parts in which to answer.
const PARTS: u32 = 4;

/// Gives `None` if the future takes longer than `limit`. Time in which the runtime did not run counts for at most a
/// quarter of the limit.
pub async fn timeout_while_running<T>(limit: Duration, future: impl Future<Output = T>) -> Option<T> {
    let mut future = pin!(future);
    for _ in 0..PARTS {
        if let Ok(output) = timeout(limit / PARTS, &mut future).await {
            return Some(output);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    #[tokio::test]
    async fn a_pause_of_the_runtime_leaves_time_to_finish() {
        let limit = Duration::from_millis(800);
        let pause_then_wait = async {
            std::thread::sleep(limit);
            sleep(Duration::from_millis(5)).await;
        };
        assert!(timeout_while_running(limit, pause_then_wait).await.is_some());
        assert!(timeout_while_running(limit / 100, std::future::pending::<()>()).await.is_none());
    }
}
