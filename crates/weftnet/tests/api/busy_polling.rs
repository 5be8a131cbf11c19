use std::time::{Duration, Instant};

use weftnet::endpoint::{Config, ConnectionManager, Event, Parameters};

/// How often this thread has called `write`. Sends on a socket do not count.
fn write_calls() -> u64 {
    let counters = std::fs::read_to_string("/proc/thread-self/io").unwrap();
    counters.lines().find_map(|line| line.strip_prefix("syscw: ")).unwrap().parse().unwrap()
}

#[test]
fn a_manager_that_never_sleeps_is_not_signalled_for_each_completion() {
    const MESSAGES: u64 = 500;
    let manager = ConnectionManager::new(Config::default().busy_polling(true)).unwrap();
    let socket = manager.listen(&"tcp://127.0.0.1:0".parse().unwrap(), Parameters::default()).unwrap();
    let dialled = manager.connect(socket.address(), Parameters::default()).unwrap();
    let (began, writes_before, mut received) = (Instant::now(), write_calls(), 0);
    while received < MESSAGES {
        assert!(began.elapsed() < Duration::from_secs(60), "only {received} messages have come");
        manager.poll(|event| match event {
            Event::Established(endpoint) if endpoint == dialled => endpoint.inject(b"ping").unwrap(),
            Event::Data { endpoint, .. } => {
                received += 1;
                endpoint.unwrap().inject(b"pong").unwrap();
            }
            _ => {}
        });
    }
    let writes = write_calls() - writes_before;
    assert!(writes < MESSAGES / 10, "{writes} calls of write");
}
