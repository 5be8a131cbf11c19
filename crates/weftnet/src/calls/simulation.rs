//! The rules of calls from seeds: three servers that are cut off, frozen and drained, under calls of every kind.

use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;

use super::*;
use crate::error::closed;
use crate::frames::simulation::{MAX_BYTES, Wire};
use crate::frames::{Body, Wait};
use crate::seeded::{Random, cover, for_each_seed, take_coverage};
use crate::{Address, Error, ErrorKind};

const CALLS: usize = 40;

/// It has the call's number in each byte.
fn payload(number: usize, len: usize) -> Bytes {
    vec![number as u8; len].into()
}

/// Each method sends back what it is sent: `echo` a value, and `mirror` a stream.
struct Method {
    key: CallKey,
    reply: Option<Bytes>,
    item: Option<Body>,
}

struct Link {
    session: SessionId,
    server: Server,
    up: Wire,
    down: Wire,
    methods: Vec<Method>,
    frozen_until: Instant,
}

struct Caller {
    id: CallId,
    data: Bytes,
    /// For `mirror`.
    items: Option<usize>,
    sent: usize,
    received: usize,
    is_idempotent: bool,
    has_timeout: bool,
    is_over: bool,
    runs: usize,
}

struct World {
    random: Random,
    now: Instant,
    cuts: bool,
    limit: usize,
    client: Client,
    links: Vec<Link>,
    callers: Vec<Caller>,
}

impl World {
    fn connect(&mut self) {
        let additions = server_additions(self.limit, &["echo", "mirror"]).unwrap();
        let ((up, _), (down, open)) = (Wire::open(frame_limit, &[]), Wire::open(frame_limit, &additions));
        let session = self.client.add_session(&Address::new("127.0.0.1", 1, None).unwrap(), open, self.now).unwrap();
        let server = Server::new([false, true].into(), self.limit, MAX_BYTES, MAX_BYTES);
        self.links.push(Link { session, server, up, down, methods: Vec::new(), frozen_until: self.now });
    }

    fn start_call(&mut self) {
        let (number, random) = (self.callers.len(), &mut self.random);
        let (items, is_idempotent) = (random.pick(&[None, None, Some(0), Some(3), Some(70)]), random.one_in(2));
        let data = payload(number, random.pick(if items == Some(70) { &[1, 3000] } else { &[1, 40_000, 300_000] }));
        let (timeout, streams) = (random.one_in(5).then(|| random.micros(3000)), items.is_some());
        // The headers are not decoded here, so they can carry the number.
        let head = CallHead { timeout, expects_stream: streams, streams_request: streams, headers: payload(number, 1) };
        let request = if streams { &[][..] } else { &data };
        let call = NewCall {
            method: if streams { "mirror" } else { "echo" }.into(),
            frame: [&head.encode()[..], request].concat().into(),
            request_bytes: request.len(),
            expects_stream: streams,
            streams_request: streams,
            is_idempotent,
            timeout,
        };
        let (id, has_timeout) = (self.client.start(call, self.now).unwrap(), timeout.is_some());
        self.callers.push(Caller {
            id,
            data,
            items,
            sent: 0,
            received: 0,
            is_idempotent,
            has_timeout,
            is_over: false,
            runs: 0,
        });
    }

    fn step_caller(&mut self, index: usize) {
        let (caller, waker) = (&mut self.callers[index], Waker::noop());
        if caller.items == Some(caller.sent) {
            self.client.end_request(caller.id);
            caller.sent += 1;
        } else if caller.items > Some(caller.sent) {
            let sent = self.client.poll_send(caller.id, &Body::Whole(caller.data.clone()), self.now, waker);
            caller.sent += usize::from(matches!(sent, Ok(Wait::Ready(()))));
        }
        match self.client.poll_item(caller.id, self.now, waker) {
            Ok(Wait::Until(_)) if !self.random.one_in(400) => return,
            Ok(Wait::Until(_)) => cover("cancelled"),
            Ok(Wait::Ready(Some(item))) => {
                assert!(item == caller.data);
                caller.received += 1;
                return;
            }
            Ok(Wait::Ready(None)) => assert_eq!(caller.received, caller.items.unwrap_or(1)),
            Err(error) => match error.kind() {
                ErrorKind::Reset if self.cuts => cover("reset"),
                ErrorKind::TimedOut if caller.has_timeout => cover("timed out"),
                ErrorKind::Unavailable if caller.has_timeout => assert_eq!(caller.runs, 0),
                _ => panic!("{error}"),
            },
        }
        self.client.forget(caller.id, self.now);
        caller.is_over = true;
    }

    fn step_link(&mut self, index: usize) {
        let (link, now) = (&mut self.links[index], self.now);
        let frame = link.up.step(self.client.writer(link.session));
        if let Some(started) = frame.and_then(|frame| link.server.handle_frame(frame, now).unwrap()) {
            let caller = &mut self.callers[usize::from(started.head.headers[0])];
            caller.runs += 1;
            assert!(caller.runs <= if caller.is_idempotent { 4 } else { 1 });
            cover(if caller.runs > 1 { "run again" } else { "run" });
            link.methods.push(Method {
                key: started.key,
                reply: (started.method == 0).then_some(started.request),
                item: None,
            });
            assert!(link.methods.len() <= self.limit);
        }
        link.methods.retain_mut(|method| !self.random.one_in(3) || step_method(&mut link.server, method, now));
        if let Some(frame) = link.down.step(&mut link.server.writer) {
            self.client.handle_frame(link.session, frame, now).unwrap();
        }
        if link.up.is_closed {
            cover("drained");
            self.close(index);
        }
    }

    fn close(&mut self, index: usize) {
        self.client.handle_close(self.links.swap_remove(index).session, &closed("cut"), self.now);
    }

    fn step(&mut self) {
        self.now += Duration::from_micros(10);
        let (link, caller) = (self.random.below(4), self.random.below(CALLS));
        match (self.random.below(600), self.links.get_mut(link)) {
            (0, Some(_)) if self.cuts => self.close(link),
            (1, Some(link)) => link.server.drain(),
            (2, Some(link)) => link.frozen_until = self.now + Duration::from_millis(2),
            (3..10, _) if self.client.servers().count() < 3 => self.connect(),
            (10..30, _) if self.callers.len() < CALLS => self.start_call(),
            (_, Some(Link { frozen_until, .. })) if *frozen_until <= self.now => self.step_link(link),
            _ => {}
        }
        if self.callers.get(caller).is_some_and(|caller| !caller.is_over) {
            self.step_caller(caller);
        }
    }
}

/// Returns whether it is still running.
fn step_method(server: &mut Server, method: &mut Method, now: Instant) -> bool {
    let (key, waker) = (method.key, Waker::noop());
    let mut mirror = || -> Result<bool, Error> {
        if let Some(item) = &method.item {
            let sent = server.poll_send(key, item, now, waker)?;
            method.item.take_if(|_| matches!(sent, Wait::Ready(())));
            return Ok(true);
        }
        let Wait::Ready(item) = server.poll_item(key, now, waker)? else { return Ok(true) };
        method.item = item.map(Body::Whole);
        Ok(method.item.is_some())
    };
    let outcome = match method.reply.take().ok_or_else(&mut mirror) {
        Ok(reply) => Ok(Some(Body::Whole(reply))),
        Err(Ok(true)) => return true,
        Err(ended) => ended.map(|_| None).map_err(Into::into),
    };
    server.finish(key, outcome, now);
    false
}

#[test]
fn every_call_settles_rightly_and_runs_once_unless_it_is_idempotent() {
    for_each_seed(0..200, |mut random| {
        let (cuts, limit, client) = (random.one_in(2), random.pick(&[1, 4, 100]), Client::default());
        let mut world = World { random, now: Instant::now(), cuts, limit, client, links: vec![], callers: vec![] };
        world.connect();
        for steps in 0.. {
            assert!(steps < 500_000, "a call never settled");
            world.step();
            if world.callers.len() == CALLS && world.callers.iter().all(|caller| caller.is_over) {
                break;
            }
        }
        assert!(matches!(world.client.poll_close(Waker::noop()), Wait::Ready(())));
    });
    let reached: Vec<_> = take_coverage().into_keys().collect();
    assert_eq!(reached, ["cancelled", "drained", "reset", "run", "run again", "timed out"]);
}

#[test]
fn a_call_that_nobody_asks_about_tells_the_time_that_is_left_and_ends_at_its_deadline() {
    let (mut client, start, waker) = (Client::default(), Instant::now(), Waker::noop());
    let after = |seconds| start + Duration::from_secs(seconds);
    let [unsent, sent] = [1, 10].map(|seconds| {
        let timeout = Some(Duration::from_secs(seconds));
        let (method, frame) = ("m".into(), CallHead { timeout, ..CallHead::default() }.encode().into());
        let (expects_stream, streams_request, is_idempotent) = (false, false, false);
        let call = NewCall { method, frame, request_bytes: 0, expects_stream, streams_request, is_idempotent, timeout };
        client.start(call, start).unwrap()
    });
    assert!(matches!(client.poll_timeouts(after(1), waker), Wait::Until(Some(next)) if next == after(10)));
    let (mut up, _) = Wire::open(frame_limit, &[]);
    let (_, open) = Wire::open(frame_limit, &server_additions(2, &["m"]).unwrap());
    let session = client.add_session(&Address::new("127.0.0.1", 1, None).unwrap(), open, after(4)).unwrap();
    let mut call = up.step(client.writer(session)).unwrap();
    assert_eq!(CallHead::decode(&mut call.body).unwrap().timeout, Some(Duration::from_secs(6)));
    client.poll_timeouts(after(10), waker);
    assert_eq!(up.step(client.writer(session)).unwrap().head.kind, wire::CANCEL);
    assert!([unsent, sent].iter().all(|id| client.poll_item(*id, start, waker).is_err()));
}
