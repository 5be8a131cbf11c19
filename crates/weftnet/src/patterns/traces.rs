//! Replays the traces that the Node.js package replays too. `__test__/vectors/calls.trace` describes their format.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use crate::calls::{self, CallHead, CallId, Client, NewCall, Server, ServerTerms, Started};
use crate::channels::simulation::Wire;
use crate::channels::{Body, Frame, Head, Link, Open, Outbox, Wait};
use crate::error::closed;
use crate::topics::{self, Feed, Inboxes, LinkProgress, Terms};
use crate::{Address, Result, WhenSlow};

const MAX_BYTES: usize = 16 << 20;
const METHODS: [&str; 2] = ["single", "streaming"];

fn number(word: &str) -> usize {
    word.parse().unwrap_or_else(|_| panic!("{word} is no number"))
}

/// The rules never look into a value, so zeroes stand for one.
fn zeroes(len: usize) -> Body {
    vec![0; len].into()
}

fn frame_of(words: &[&str]) -> Frame {
    let field = |word: &&str| match word.split_once(':').unwrap() {
        ("u32", digits) => (number(digits) as u32).to_le_bytes().to_vec(),
        ("u64", digits) => (number(digits) as u64).to_le_bytes().to_vec(),
        ("topic", name) => [&[0, name.len() as u8], name.as_bytes()].concat(),
        (_, len) => vec![0; number(len)],
    };
    let head = Head::new(number(words[0]) as u8, number(words[1]) as u32).with(number(words[2]) as u16);
    Frame { head, body: words[3..].iter().map(field).collect::<Vec<_>>().concat().into() }
}

/// Only the last field of a frame is ever long, and then it is all zeroes.
fn describe(link: &str, Frame { head: Head { kind, argument, channel }, body }: Frame) -> String {
    format!("{link} {channel} kind {kind}/{argument}, {} bytes: {:x}", body.len(), body.slice(..body.len().min(32)))
}

fn by_channel(mut events: Vec<String>) -> Vec<String> {
    events.sort_by_key(|event| event.split(' ').take(2).map(String::from).collect::<Vec<_>>());
    events
}

fn is_ready<T>(polled: Result<Wait<T>>) -> bool {
    matches!(polled, Ok(Wait::Ready(_)))
}

enum End {
    /// With the calls whose methods have yet to start.
    Server(Box<Server>, Vec<Started>),
    Client(Box<Client>),
    Publisher(Box<Feed>),
    Subscriber(Box<Inboxes>),
}

struct Connection {
    wire: Arc<Wire>,
    /// What the end calls it.
    id: usize,
    /// When a publisher next looks whether its subscriber is stuck.
    check_at: Option<Instant>,
}

/// What the user's code waits to do with one call or subscription.
#[derive(Default)]
struct Script {
    /// What a client or a subscriber calls it.
    id: usize,
    served: Option<Started>,
    reads: usize,
    items: VecDeque<Body>,
    /// What follows the items: a reply, or `None` for the end of the stream.
    last: Option<Option<Body>>,
}

impl Script {
    fn read(&mut self, mut try_read: impl FnMut() -> bool) {
        while self.reads > 0 && try_read() {
            self.reads -= 1;
        }
    }

    /// Returns what follows the items, once they have all gone.
    fn send(&mut self, mut try_send: impl FnMut(&Body) -> bool) -> Option<Option<Body>> {
        while self.items.front().is_some_and(&mut try_send) {
            self.items.pop_front();
        }
        self.last.take_if(|_| self.items.is_empty())
    }
}

struct Replay {
    end: End,
    now: Instant,
    links: BTreeMap<String, Connection>,
    /// What a subscriber calls the publisher behind each link.
    sources: BTreeMap<String, usize>,
    scripts: BTreeMap<usize, Script>,
    events: Vec<String>,
}

impl Replay {
    fn new(end: &str) -> Self {
        let end = match end {
            "server" => End::Server(Self::server(Outbox::new(Wire::new(0)), None), Vec::new()),
            "client" => End::Client(Box::default()),
            "publisher" => End::Publisher(Box::default()),
            _ => End::Subscriber(Box::default()),
        };
        Self {
            end,
            now: Instant::now(),
            links: BTreeMap::new(),
            sources: BTreeMap::new(),
            scripts: BTreeMap::new(),
            events: Vec::new(),
        }
    }

    fn server(outbox: Outbox, limit: Option<usize>) -> Box<Server> {
        Server::new(ServerTerms::new([false, true], limit, MAX_BYTES), outbox, MAX_BYTES).into()
    }

    fn connect(&mut self, name: &str, setting: Option<usize>) -> Result<()> {
        let (wire, address, mut id) = (Wire::new(usize::MAX), Address::new("127.0.0.1", 1, None)?, 0);
        let (outbox, timeout) = (Outbox::new(wire.clone()), setting.map(|ms| Duration::from_millis(ms as u64)));
        match &mut self.end {
            End::Server(server, _) => *server = Self::server(outbox, setting),
            End::Client(client) => {
                let open =
                    Open { max_bytes: MAX_BYTES, additions: calls::server_additions(setting, &METHODS, true)?.into() };
                id = client.add_session(&address, Arc::default(), outbox, open, self.now)?;
            }
            End::Publisher(feed) => {
                if self.links.is_empty() {
                    **feed = Feed::new(timeout);
                }
                id = feed.add_subscriber(&address, outbox, MAX_BYTES);
            }
            End::Subscriber(inboxes) => {
                let source = *self.sources.entry(name.into()).or_insert_with(|| inboxes.add_source());
                id = inboxes.handle_open(source, &address, outbox, &topics::publisher_additions(timeout))?;
            }
        }
        self.links.insert(name.into(), Connection { wire, id, check_at: None });
        Ok(())
    }

    fn deliver(&mut self, link: &str, frame: Frame) {
        let (id, now) = (self.links[link].id, self.now);
        let outcome = match &mut self.end {
            End::Server(server, unstarted) => server.handle_frame(frame, now).map(|call| unstarted.extend(call)),
            End::Client(client) => client.handle_frame(id, frame, now),
            End::Publisher(feed) => feed.handle_frame(id, frame, now).map(drop),
            End::Subscriber(inboxes) => inboxes.handle_frame(id, frame, now),
        };
        self.events.extend(outcome.is_err().then(|| format!("refuse {link}")));
    }

    fn script(&mut self, id: &str) -> &mut Script {
        self.scripts.get_mut(&number(id)).expect("no such call or subscription")
    }

    fn step(&mut self, words: &[&str]) -> Result<()> {
        let now = self.now;
        match (words, &mut self.end) {
            (["connect", link, setting @ ..], _) => self.connect(link, setting.first().copied().map(number))?,
            (["from", link, frame @ ..], _) => self.deliver(link, frame_of(frame)),
            (["back-up", link], _) => self.links[*link].wire.state().capacity = 0,
            (["flow", link], _) => self.links[*link].wire.state().capacity = usize::MAX,
            ([verb @ ("outage" | "resume"), link], _) => {
                self.links[*link].wire.state().is_in_outage = *verb == "outage"
            }
            (["lose", link], End::Client(client)) => {
                client.handle_close(self.links.remove(*link).unwrap().id, &closed("lost"), now);
            }
            (["lose", link], End::Subscriber(inboxes)) => {
                _ = inboxes.handle_close(self.links.remove(*link).unwrap().id, false)
            }
            (["wait", ms], _) => (0..number(ms)).for_each(|_| {
                self.now += Duration::from_millis(1);
                self.settle();
            }),
            (["call", id, method, flags, ms], End::Client(client)) => {
                let started = client.start(new_call(number(method), number(flags), number(ms)), now)?;
                self.scripts.insert(number(id), Script { id: started as usize, ..Script::default() });
            }
            (["yield", id, len], _) => self.script(id).items.push_back(zeroes(number(len))),
            (["end", id], _) => self.script(id).last = Some(None),
            (["return", id, len], _) => self.script(id).last = Some(Some(zeroes(number(len)))),
            (["read", id], _) => self.script(id).reads += 1,
            (["cancel", id], End::Client(client)) => client.forget(self.scripts[&number(id)].id as CallId, now),
            (["drain", _], End::Server(server, _)) => server.drain(),
            ([verb @ ("publish" | "retain"), topic, len], End::Publisher(feed)) => {
                feed.publish((*topic).into(), (&zeroes(number(len))).into(), *verb == "retain", now)?;
            }
            (["finish", link], End::Publisher(feed)) => feed.finish(self.links[*link].id, true),
            (["subscribe", id, policy, window, topic], End::Subscriber(inboxes)) => {
                let when_slow = [WhenSlow::Wait, WhenSlow::Drop, WhenSlow::Latest][number(policy)];
                let terms = Terms { filters: [(*topic).into()].into(), when_slow, window: number(window) as u64 };
                self.scripts.insert(number(id), Script { id: inboxes.subscribe(terms)?, ..Script::default() });
            }
            (["unsubscribe", id], End::Subscriber(inboxes)) => {
                inboxes.unsubscribe(self.scripts.remove(&number(id)).unwrap().id);
            }
            _ => panic!("this end has no step {words:?}"),
        }
        self.settle();
        Ok(())
    }

    /// Nothing wakes a script, so every one is polled until a round brings nothing new.
    fn settle(&mut self) {
        let mut seen = None;
        while seen.replace(self.events.len()) != Some(self.events.len()) {
            self.move_frames();
            self.run_scripts();
            self.move_frames();
        }
    }

    fn move_frames(&mut self) {
        for (name, Connection { wire, id, .. }) in &self.links {
            let (is_backed_up, mut moved) = (wire.state().capacity == 0, None);
            while !is_backed_up && !wire.is_in_outage() && moved.replace(wire.state().moved) != moved {
                self.events.extend(wire.step(self.now).map(|frame| describe(name, frame)));
            }
            let sent = wire.take_sent();
            match &mut self.end {
                End::Server(server, _) => server.handle_sent(&sent),
                End::Client(client) => client.handle_sent(*id, &sent),
                End::Publisher(feed) => feed.handle_sent(*id, &sent, self.now),
                End::Subscriber(inboxes) => inboxes.handle_sent(*id, &sent),
            }
        }
    }

    /// Does what the tasks of `patterns` would.
    fn run_scripts(&mut self) {
        let (now, waker) = (self.now, Waker::noop());
        match &mut self.end {
            End::Server(server, unstarted) => {
                for call in std::mem::take(unstarted) {
                    match server.poll_start(call.key, now, waker) {
                        Ok(Wait::Ready(())) => {
                            let id = self.scripts.len() + 1;
                            self.events.push(format!("run {id} {}", call.method));
                            self.scripts.insert(id, Script { served: Some(call), ..Script::default() });
                        }
                        Ok(Wait::Until(_)) => unstarted.push(call),
                        Err(_) => server.finish(call.key, Ok(None), now),
                    }
                }
                for script in self.scripts.values_mut() {
                    let Started { key, abort, deadline, .. } = script.served.as_ref().unwrap();
                    let (key, is_aborted) = (*key, abort.initialized() || deadline.is_some_and(|at| at <= now));
                    script.read(|| is_ready(server.poll_item(key, now, waker)));
                    let last = script.send(|item| is_ready(server.poll_send(key, item, now, waker)));
                    if let Some(last) = last.or(is_aborted.then_some(None)) {
                        server.finish(key, Ok(last), now);
                    }
                }
            }
            End::Client(client) => {
                client.poll_timeouts(now, waker);
                for script in self.scripts.values_mut() {
                    let id = script.id as CallId;
                    script.read(|| is_ready(client.poll_item(id, now, waker)));
                    let last = script.send(|item| is_ready(client.poll_send(id, item, now, waker)));
                    last.into_iter().for_each(|_| client.end_request(id));
                }
            }
            End::Publisher(feed) => {
                for Connection { wire, id, check_at } in self.links.values_mut() {
                    if check_at.take_if(|at| *at <= now).is_some() {
                        feed.check(*id, LinkProgress { count: wire.state().moved, ..LinkProgress::default() }, now);
                    }
                    if let Wait::Ready(interval) = feed.poll_check_interval(*id, waker) {
                        check_at.get_or_insert(now + interval);
                    }
                }
            }
            End::Subscriber(inboxes) => {
                for script in self.scripts.values_mut() {
                    let id = script.id;
                    script.read(|| is_ready(Ok(inboxes.poll_delivery(id, now, waker))));
                }
            }
        }
    }
}

fn new_call(method: usize, flags: usize, timeout_ms: usize) -> NewCall {
    let (expects_stream, streams_request) = (flags & 1 != 0, flags & 2 != 0);
    let timeout = (timeout_ms > 0).then(|| Duration::from_millis(timeout_ms as u64));
    let (method, request_bytes) = (METHODS[method].into(), if streams_request { 0 } else { 16 });
    let head = CallHead { timeout, expects_stream, streams_request, ..CallHead::default() };
    let frame = [head.encode(), vec![0; request_bytes]].concat().into();
    NewCall { method, frame, request_bytes, expects_stream, streams_request, is_idempotent: false, timeout }
}

/// Each repeat of a line, with the meanings of its words put in.
fn expand(line: &str, meanings: &HashMap<&str, &str>) -> Vec<String> {
    let repeated = line.rsplit_once(" x").and_then(|(start, times)| Some((start, times.parse().ok()?)));
    let (line, times) = repeated.unwrap_or((line, 1));
    let line = line.split(' ').map(|word| *meanings.get(word).unwrap_or(&word)).collect::<Vec<_>>().join(" ");
    (1..=times).map(|count| line.replace('$', &count.to_string())).collect()
}

fn event_of(line: String) -> String {
    match line.split(' ').collect::<Vec<_>>()[..] {
        ["run" | "refuse", ..] => line,
        ref words => describe(words[0], frame_of(&words[1..])),
    }
}

fn replay(file: &str) {
    let text =
        std::fs::read_to_string(format!("{}/../../__test__/vectors/{file}", env!("CARGO_MANIFEST_DIR"))).unwrap();
    let mut lines = text.lines().zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with('#')).peekable();
    let (mut meanings, mut case) = (HashMap::new(), None);
    while let Some((line, line_number)) = lines.next() {
        match line.splitn(3, ' ').collect::<Vec<_>>()[..] {
            ["let", word, meaning] => _ = meanings.insert(word, meaning),
            ["case", end, _] => case = Some(Replay::new(end)),
            _ => {
                let (case, mut expected) = (case.as_mut().unwrap(), Vec::new());
                for step in expand(line, &meanings) {
                    case.step(&step.split(' ').collect::<Vec<_>>()).unwrap();
                }
                while let Some((line, _)) = lines.next_if(|(line, _)| line.starts_with("> ")) {
                    expected.extend(expand(&line[2..], &meanings).into_iter().map(event_of));
                }
                let events = std::mem::take(&mut case.events);
                assert_eq!(by_channel(events), by_channel(expected), "{file}:{line_number}: {line}");
            }
        }
    }
    assert!(case.is_some(), "{file} has no case");
}

#[test]
fn calls_send_the_frames_of_their_traces() {
    replay("calls.trace");
}

#[test]
fn topics_send_the_frames_of_their_traces() {
    replay("topics.trace");
}
