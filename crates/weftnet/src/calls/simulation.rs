//! The rules of calls from seeds: three servers that are slow, cut off, frozen and drained, under calls of every kind.

use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::Bytes;
use tokio::sync::SetOnce;

use super::*;
use crate::channels::simulation::{MAX_BYTES, Wire, open_with};
use crate::channels::{Body, Frame, Head, Outbox, Wait};
use crate::error::closed;
use crate::seeded::{Random, cover, for_each_seed, take_coverage};
use crate::{Address, Error, ErrorKind};

const CALLS: usize = 40;
const PAUSE: Duration = Duration::from_secs(12);

/// It has the call's number in each byte.
fn payload(number: usize, len: usize) -> Bytes {
    vec![number as u8; len].into()
}

/// `echo` sends back a value, and `mirror` a stream. `hang` never returns, and is dropped when its call is aborted.
struct Method {
    hangs_until: Option<Arc<SetOnce<Error>>>,
    key: CallKey,
    caller: usize,
    has_started: bool,
    reply: Option<Bytes>,
    item: Option<Body>,
}

struct Link {
    session: SessionId,
    server: Server,
    up: Arc<Wire>,
    down: Arc<Wire>,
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
    pauses_left: u8,
    limit: Option<usize>,
    client: Client,
    links: Vec<Link>,
    callers: Vec<Caller>,
}

impl World {
    fn connect(&mut self) {
        let additions = server_additions(self.limit, &["echo", "mirror", "hang"], true).unwrap();
        let [up, down] = [0, 1].map(|_| Wire::new(self.random.pick(&[1, 4, 100])));
        let session = add_session(&mut self.client, &up, additions, self.now);
        let terms = ServerTerms::new([false, true, false], self.limit, MAX_BYTES);
        let server = Server::new(terms, Outbox::new(down.clone()), MAX_BYTES);
        self.links.push(Link { session, server, up, down, methods: Vec::new(), frozen_until: self.now });
    }

    fn start_call(&mut self) {
        let (number, random) = (self.callers.len(), &mut self.random);
        let (items, is_idempotent) = (random.pick(&[None, None, Some(0), Some(3), Some(70)]), random.one_in(2));
        let data = payload(number, random.pick(if items == Some(70) { &[1, 3000] } else { &[1, 40_000, 300_000] }));
        let (timeout, streams) = (random.one_in(5).then(|| random.micros(3000)), items.is_some());
        let plain_method = if random.one_in(5) { "hang" } else { "echo" };
        // The headers are not decoded here, so they can carry the number.
        let head = CallHead { timeout, expects_stream: streams, streams_request: streams, headers: payload(number, 1) };
        let request = if streams { &[][..] } else { &data };
        let call = NewCall {
            method: if streams { "mirror" } else { plain_method }.into(),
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
                ErrorKind::TimedOut if error.to_string().contains("never sent") => {
                    assert!(caller.has_timeout && caller.runs == 0);
                    cover("never sent");
                }
                ErrorKind::TimedOut if caller.has_timeout => cover("timed out"),
                // A request stream cannot be read again for another connection.
                ErrorKind::Unavailable if caller.has_timeout || (self.cuts && caller.items.is_some()) => {
                    assert_eq!(caller.runs, 0)
                }
                _ => panic!("{error}"),
            },
        }
        self.client.forget(caller.id, self.now);
        caller.is_over = true;
    }

    fn step_link(&mut self, index: usize) {
        let (link, now) = (&mut self.links[index], self.now);
        let is_paused = link.down.state().is_paused;
        let frame = if is_paused { None } else { link.up.step(now) };
        self.client.handle_sent(link.session, &link.up.take_sent());
        if let Some(started) = frame.and_then(|frame| link.server.handle_frame(frame, now).unwrap()) {
            link.methods.push(Method {
                hangs_until: (started.method == 2).then_some(started.abort),
                key: started.key,
                caller: started.head.headers[0].into(),
                has_started: false,
                reply: (started.method == 0).then_some(started.request),
                item: None,
            });
            assert!(link.methods.len() <= self.limit.unwrap_or(CALLS));
        }
        link.methods.retain_mut(|method| {
            let caller = &mut self.callers[method.caller];
            !self.random.one_in(3) || step_method(&mut link.server, method, caller, now)
        });
        let frame = link.down.step(now);
        link.server.handle_sent(&link.down.take_sent());
        if let Some(frame) = frame {
            self.client.handle_frame(link.session, frame, now).unwrap();
        }
        if link.up.state().is_closed {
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
            (3, Some(link)) => link.up.state().time_per_page = Duration::from_millis(3),
            (4, Some(link)) => link.down.state().time_per_page = Duration::from_millis(3),
            // An outage that the connection resumes from.
            (5, Some(link)) if self.random.one_in(4) => link.frozen_until = self.now + Duration::from_millis(20),
            // This whole program pauses, for longer than a call waits for a server.
            (6, _) if self.pauses_left > 0 => (self.now, self.pauses_left) = (self.now + PAUSE, self.pauses_left - 1),
            (7..14, _) if self.client.servers().count() < 3 => self.connect(),
            (14..34, _) if self.callers.len() < CALLS => self.start_call(),
            (_, Some(Link { frozen_until, .. })) if *frozen_until <= self.now => self.step_link(link),
            _ => {}
        }
        if self.callers.get(caller).is_some_and(|caller| !caller.is_over) {
            self.step_caller(caller);
        }
    }
}

/// Returns whether it is still running.
fn step_method(server: &mut Server, method: &mut Method, caller: &mut Caller, now: Instant) -> bool {
    let (key, waker) = (method.key, Waker::noop());
    if !method.has_started {
        match server.poll_start(key, now, waker) {
            Ok(Wait::Ready(())) => method.has_started = true,
            Ok(Wait::Until(_)) => return true,
            Err(_) => {
                server.finish(key, Ok(None), now);
                return false;
            }
        }
        caller.runs += 1;
        assert!(caller.runs <= if caller.is_idempotent { 4 } else { 1 });
        cover(if caller.runs > 1 { "run again" } else { "run" });
    }
    if let Some(abort) = &method.hangs_until {
        if abort.initialized() {
            cover("dropped");
            server.finish(key, Ok(None), now);
        }
        return !abort.initialized();
    }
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
        Err(ended) => ended.map(|_| None).map_err(|error| Failure::Threw(error.into())),
    };
    server.finish(key, outcome, now);
    false
}

#[test]
fn every_call_settles_rightly_and_runs_once_unless_it_is_idempotent() {
    for_each_seed(0..200, |mut random| {
        let (cuts, limit, client) = (random.one_in(2), random.pick(&[Some(1), Some(4), None]), Client::default());
        let (now, links, callers) = (Instant::now(), vec![], vec![]);
        let mut world = World { random, now, cuts, pauses_left: 2, limit, client, links, callers };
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
    assert_eq!(reached, ["cancelled", "drained", "dropped", "never sent", "reset", "run", "run again", "timed out"]);
}

fn call_to(client: &mut Client, method: &str, timeout: Option<Duration>, now: Instant) -> CallId {
    let (method, frame) = (method.into(), CallHead { timeout, ..CallHead::default() }.encode().into());
    let (expects_stream, streams_request, is_idempotent) = (false, false, false);
    let call = NewCall { method, frame, request_bytes: 0, expects_stream, streams_request, is_idempotent, timeout };
    client.start(call, now).unwrap()
}

fn add_session(client: &mut Client, up: &Arc<Wire>, additions: Vec<u8>, now: Instant) -> SessionId {
    let address = Address::new("127.0.0.1", 1, None).unwrap();
    client.add_session(&address, Arc::default(), Outbox::new(up.clone()), open_with(additions), now).unwrap()
}

/// Gives the client a server with the methods `m` and `other`. Returns the wire that leads there, on which every frame waits.
fn add_server(client: &mut Client, limit: Option<usize>, now: Instant) -> (SessionId, Arc<Wire>) {
    let up = Wire::new(0);
    (add_session(client, &up, server_additions(limit, &["m", "other"], true).unwrap(), now), up)
}

#[test]
fn a_call_that_nobody_asks_about_tells_the_time_that_is_left_and_ends_at_its_deadline() {
    let (mut client, start, waker) = (Client::default(), Instant::now(), Waker::noop());
    let after = |seconds| start + Duration::from_secs(seconds);
    let [unsent, sent] = [1, 10].map(|seconds| call_to(&mut client, "m", Some(Duration::from_secs(seconds)), start));
    assert!(matches!(client.poll_timeouts(after(1), waker), Wait::Until(Some(next)) if next == after(10)));
    let (_, up) = add_server(&mut client, Some(2), after(4));
    let mut call = up.step(after(4)).unwrap();
    assert_eq!(CallHead::decode(&mut call.body).unwrap().timeout, Some(Duration::from_secs(6)));
    client.poll_timeouts(after(10), waker);
    assert_eq!(up.step(after(10)).unwrap().head.kind, wire::CANCEL);
    assert!([unsent, sent].iter().all(|id| client.poll_item(*id, start, waker).is_err()));
}

#[test]
fn after_a_pause_a_reply_that_has_come_is_read_before_the_deadline_counts() {
    let (mut client, start, waker) = (Client::default(), Instant::now(), Waker::noop());
    let (session, _) = add_server(&mut client, None, start);
    let [answered, unanswered] = [0, 1].map(|_| call_to(&mut client, "m", Some(Duration::from_secs(1)), start));
    client.poll_timeouts(start + PAUSE, waker);
    let reply = Frame { head: Head::new(wire::REPLY, 1), body: Bytes::new() };
    client.handle_frame(session, reply, start + PAUSE).unwrap();
    let later = start + PAUSE + Duration::from_millis(100);
    assert!(matches!(client.poll_item(answered, later, waker), Ok(Wait::Ready(Some(_)))));
    assert_eq!(client.poll_item(unanswered, later, waker).err().unwrap().kind(), ErrorKind::TimedOut);
}

#[test]
fn a_method_with_no_room_shuts_out_no_other_and_calls_that_never_left_go_to_another_server() {
    let (mut client, now) = (Client::default(), Instant::now());
    let (lost, _) = add_server(&mut client, None, now);
    (0..1100).for_each(|_| _ = call_to(&mut client, "m", None, now));
    call_to(&mut client, "other", None, now);
    client.handle_close(lost, &closed("cut"), now);
    let (_, up) = add_server(&mut client, None, now);
    let methods: Vec<_> = std::iter::from_fn(|| up.step(now)).map(|it| it.head.argument).collect();
    assert_eq!([0, 1].map(|method| methods.iter().filter(|it| **it == method).count()), [1024, 1]);
}
