use std::task::Poll;
use std::thread;
use std::time::{Duration, Instant};

use weftnet::{ErrorKind, blocking};

use crate::common::{free_port, pattern};

fn echo_through_a_thread() {
    let listener = blocking::listen(free_port(0)).unwrap();
    let client = blocking::connect(listener.address()).unwrap();
    let server = listener.accept().unwrap();
    let echo = thread::spawn(move || {
        while let Some(message) = server.recv()? {
            server.send_tagged(message.data, message.tag + 1)?;
        }
        server.close()
    });
    assert_eq!(client.recv_timeout(Duration::from_millis(20)).unwrap_err().kind(), ErrorKind::TimedOut);
    for size in (0..300).chain([20 << 20]) {
        client.send(pattern(size, size)).unwrap();
        assert!(client.recv().unwrap().is_some_and(|message| message.data == pattern(size, size) && message.tag == 1));
    }
    client.flush().and_then(|()| client.end()).unwrap();
    assert_eq!(client.recv_timeout(Duration::MAX).unwrap(), None);
    blocking::wait(client.as_async().closed()).and(echo.join().unwrap()).unwrap();
}

#[test]
fn it_needs_no_executor() {
    echo_through_a_thread();
}

#[tokio::test]
async fn it_does_not_hang_inside_a_task() {
    tokio::spawn(async { echo_through_a_thread() }).await.unwrap();
}

#[test]
fn a_future_that_parks_its_thread_still_hears_its_waker() {
    let mut polls = 0;
    let future = std::future::poll_fn(|context| {
        polls += 1;
        if polls > 1 {
            return Poll::Ready(Ok(()));
        }
        context.waker().wake_by_ref();
        // This uses up the token that the waker has left.
        thread::park();
        Poll::Pending
    });
    let (limit, began) = (Duration::from_secs(60), Instant::now());
    blocking::wait_timeout(limit, future).unwrap();
    assert!(began.elapsed() < limit, "only the deadline woke it");
}
