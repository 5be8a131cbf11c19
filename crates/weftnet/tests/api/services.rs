//! One server's methods, layers, errors and counters.

use std::error::Error as StdError;
use std::future::{pending, ready};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::{Duration, Instant};

use anyhow::Context;
use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, mpsc, oneshot};
use tower::layer::layer_fn;
use tower::limit::ConcurrencyLimitLayer;
use tower::load_shed::LoadShedLayer;
use tower::timeout::TimeoutLayer;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, ServiceExt, service_fn};
use weftnet::value::Array;
use weftnet::{
    Answer, CallContext, CallCounts, ConnectOptions, Error, ErrorKind, IncomingCall, ItemSender, Items, Method, Next,
    RemoteError, RpcClient, RpcServer, ServeOptions, Service,
};

use crate::common::{free_port, manager, start};
use crate::{PATIENCE, in_time, until};

const LENGTH: Method<String, usize> = Method::new("length");
const REPEAT: Method<Vec<u32>, Items<u32>> = Method::new("repeat");
const SUM: Method<Items<u32>, u32> = Method::new("sum");
const DOUBLE: Method<Items<u32>, Items<u32>> = Method::new("double");
const FAIL: Method<String, ()> = Method::new("fail");

async fn served_with<S: Clone + Send + Sync + 'static>(
    service: Service<S>,
    options: ServeOptions,
) -> (RpcClient, RpcServer) {
    let manager = manager();
    let server = RpcServer::listen(&manager, free_port(0), service, options).await.unwrap();
    (RpcClient::connect(&manager, server.address(), ConnectOptions::default()).await.unwrap(), server)
}

async fn served<S: Clone + Send + Sync + 'static>(service: Service<S>) -> (RpcClient, RpcServer) {
    served_with(service, ServeOptions::default()).await
}

fn over_quota() -> RemoteError {
    RemoteError::new("over quota").with_code("E_QUOTA").with_details(&30)
}

fn four_shapes() -> Service {
    Service::new()
        .handle(LENGTH, async |text, _| Ok(text.len()))
        .handle_stream(REPEAT, async |numbers, mut to, _| {
            for number in numbers {
                to.send(&number).await?;
            }
            Ok(())
        })
        .handle(SUM, async |numbers, _| Ok(numbers.try_fold(0, async |sum, number| Ok(sum + number)).await?))
        .handle_stream(DOUBLE, async |mut numbers, mut to, _| {
            while let Some(number) = Items::next(&mut numbers).await? {
                to.send(&(2 * number)).await?;
            }
            Ok(())
        })
        .handle(FAIL, async |_, _| Err(over_quota().into()))
}

type Wrapped = BoxCloneSyncService<IncomingCall, Answer, BoxError>;

fn around<F: Future<Output = Result<Answer, BoxError>> + Send + 'static>(
    run: impl Fn(IncomingCall, Next) -> F + Clone + Send + Sync + 'static,
) -> impl Layer<Next, Service = Wrapped> + Send + Sync + 'static {
    layer_fn(move |next: Next| {
        let run = run.clone();
        Wrapped::new(service_fn(move |call| run(call, next.clone())))
    })
}

type Log = Arc<Mutex<Vec<String>>>;

fn logging(name: &'static str, log: &Log) -> impl Layer<Next, Service = Wrapped> + Send + Sync + 'static {
    let log = log.clone();
    around(move |call, next| {
        let log = log.clone();
        async move {
            log.lock().push(format!("{name} {}", call.context().method()));
            let outcome = next.oneshot(call).await;
            let thrown = outcome.as_ref().err().map(|error| error.downcast_ref().and_then(Error::remote));
            let end = thrown.map_or("done", |thrown| thrown.and_then(|it| it.code.as_deref()).unwrap_or("unsuited"));
            log.lock().push(format!("{name} {end}"));
            outcome
        }
    })
}

fn counted(counts: CallCounts) -> [u64; 4] {
    [counts.running, counts.waiting, counts.succeeded, counts.failed]
}

#[tokio::test]
async fn a_declared_method_has_four_shapes_and_takes_borrowed_requests() {
    let (client, _server) = served(four_shapes()).await;
    assert_eq!(client.method(LENGTH).call("four").await.unwrap(), 4);
    assert_eq!(client.method(LENGTH).timeout(PATIENCE).call(&String::from("owned")).await.unwrap(), 5);
    assert_eq!(client.call::<usize>(LENGTH.name(), "by name").await.unwrap(), 7);
    let repeated = client.method(REPEAT).stream(&[1, 2, 3][..]).unwrap();
    assert_eq!(repeated.try_collect::<Vec<_>>().await.unwrap(), [1, 2, 3]);

    let (mut numbers, sum) = client.method(SUM).call_with_items().unwrap();
    for number in [1, 2, 3] {
        numbers.send(&number).await.unwrap();
    }
    numbers.finish();
    assert_eq!(sum.value().await.unwrap(), 6);

    let (mut numbers, mut doubled) = client.method(DOUBLE).stream_with_items().unwrap();
    numbers.send(&21).await.unwrap();
    assert_eq!(doubled.try_next().await.unwrap(), Some(42));
    numbers.finish();
    assert_eq!(doubled.try_next().await.unwrap(), None);
}

#[tokio::test]
async fn methods_share_their_services_state() {
    let service = Service::with_state(Arc::new(AtomicU32::new(0)))
        .handle(LENGTH, async |_, context| Ok(context.state().fetch_add(1, SeqCst) as usize))
        .method("read", async |(): (), context| Ok((context.method().to_owned(), context.state().load(SeqCst))));
    let (client, _server) = served(service).await;
    for expected in 0..2 {
        assert_eq!(client.method(LENGTH).call("").await.unwrap(), expected);
    }
    assert_eq!(client.call::<(String, u32)>("read", &()).await.unwrap(), ("read".into(), 2));
}

#[tokio::test]
async fn the_first_layer_is_outermost_and_sees_how_each_call_ends() {
    let log = Log::default();
    let service = four_shapes().layer(logging("outer", &log)).layer(logging("inner", &log));
    let (client, _server) = served(service.method("late", async |(): (), _| Ok(()))).await;
    let check = |method: &str, end: &str| {
        let expected = [("outer", method), ("inner", method), ("inner", end), ("outer", end)];
        assert_eq!(std::mem::take(&mut *log.lock()), expected.map(|(layer, what)| format!("{layer} {what}")));
    };
    client.call::<()>("late", &()).await.unwrap();
    check("late", "done");

    let error = client.method(FAIL).call("").await.unwrap_err();
    assert_eq!((error.remote(), error.remote().unwrap().details().unwrap()), (Some(&over_quota()), Some(30)));
    check("fail", "E_QUOTA");

    let (mut numbers, mut doubled) = client.method(DOUBLE).stream_with_items().unwrap();
    numbers.send(&1).await.unwrap();
    assert_eq!(doubled.try_next().await.unwrap(), Some(2));
    assert_eq!(*log.lock(), ["outer double", "inner double"]);
    numbers.finish();
    assert_eq!(doubled.try_next().await.unwrap(), None);
    check("double", "done");

    let layered = client.call::<usize>("length", &7).await.unwrap_err();
    check("length", "unsuited");
    let (bare_client, _bare_server) = served(four_shapes()).await;
    let bare = bare_client.call::<usize>("length", &7).await.unwrap_err();
    assert_eq!((layered.kind(), layered.remote()), (bare.kind(), bare.remote()));
    assert!(layered.to_string().contains("has not run"), "{layered}");
}

#[tokio::test]
async fn a_layer_refuses_with_a_code_or_hands_a_value_to_the_method() {
    struct User(String);
    let authenticate = around(async |mut call: IncomingCall, next: Next| {
        let user = call.context().headers().get("user").cloned();
        call.insert_extension(User(user.ok_or_else(|| RemoteError::new("who?").with_code("E_AUTH"))?));
        next.oneshot(call).await
    });
    let who = async |(): (), context: CallContext| {
        Ok((context.extension::<User>().unwrap().0.clone(), context.extension::<u8>().copied()))
    };
    let (client, _server) = served(four_shapes().layer(authenticate).method("who", who)).await;
    let reply: (String, Option<u8>) = client.method("who").header("user", "ada").call(&()).await.unwrap();
    assert_eq!(reply, ("ada".into(), None));
    let of_stream = client.method(REPEAT).stream(&vec![1]).unwrap().try_next().await.unwrap_err();
    for error in [client.call::<()>("who", &()).await.unwrap_err(), of_stream] {
        assert_eq!(error.remote(), Some(&RemoteError::new("who?").with_code("E_AUTH")));
    }
}

/// Its method `hold` takes one permit of the gate.
fn holding(gate: &Arc<Semaphore>) -> Service<Arc<Semaphore>> {
    Service::with_state(gate.clone()).handle(LENGTH, async |text, _| Ok(text.len())).method(
        "hold",
        async |(): (), context| {
            context.state().acquire().await?.forget();
            Ok(())
        },
    )
}

#[tokio::test]
async fn one_concurrency_limit_holds_for_all_methods_and_clients() {
    let (gate, log) = (Arc::new(Semaphore::new(0)), Log::default());
    let service = holding(&gate).layer(LoadShedLayer::new()).layer(ConcurrencyLimitLayer::new(1));
    let (client, server) = served(service.layer(logging("inside", &log))).await;
    let other = RpcClient::connect(&manager(), server.address(), ConnectOptions::default()).await.unwrap();
    let held = start(client.call::<()>("hold", &())).await;
    until(|| !log.lock().is_empty()).await;
    assert_eq!(other.method(LENGTH).call("a").await.unwrap_err().remote().unwrap().message, "service overloaded");
    gate.add_permits(1);
    held.await.unwrap();
    assert_eq!(other.method(LENGTH).call("a").await.unwrap(), 1);
}

#[tokio::test]
async fn a_call_waits_for_a_limit_and_a_cancelled_call_frees_its_place() {
    let (gate, log) = (Arc::new(Semaphore::new(0)), Log::default());
    let service = holding(&gate).layer(ConcurrencyLimitLayer::new(1)).layer(logging("inside", &log));
    let (client, server) = served(service).await;
    let held = start(client.call::<()>("hold", &())).await;
    until(|| !log.lock().is_empty()).await;
    let waiting = start(client.method(LENGTH).call("a")).await;
    until(|| server.stats().methods["length"].running == 1).await;
    assert_eq!(*log.lock(), ["inside hold"]);
    drop(held);
    assert_eq!(in_time(waiting).await.unwrap(), 1);
}

#[tokio::test]
async fn streams_that_wait_for_a_limit_do_not_hold_up_the_one_that_runs() {
    let large = async |(): (), mut to: ItemSender<Array<u8>>, _| {
        let item = Array::from(vec![0; 1 << 20]);
        for _ in 0..2 {
            to.send(&item).await?;
        }
        Ok(())
    };
    let (client, server) = served(Service::new().stream("large", large).layer(ConcurrencyLimitLayer::new(1))).await;
    let count = async |_| {
        let count = client.stream::<Array<u8>>("large", &()).unwrap().filter(|it| ready(it.is_ok())).count().await;
        // A server that is held up widens its allowance until every call has started.
        assert!(server.stats().methods["large"].running < 290);
        count
    };
    assert_eq!(count(0).await, 2);
    assert_eq!(in_time(join_all((0..300).map(count))).await, [2; 300]);
}

#[tokio::test]
async fn a_timeout_layer_ends_a_method_that_hangs() {
    let service = holding(&Arc::new(Semaphore::new(0))).layer(TimeoutLayer::new(Duration::from_millis(20)));
    let (client, _server) = served(service).await;
    let error = in_time(client.call::<()>("hold", &())).await.unwrap_err();
    assert_eq!(error.remote().unwrap().message, "request timed out");
}

#[tokio::test]
async fn a_method_runs_in_a_span_with_its_name() {
    #[derive(Clone, Default)]
    struct Output(Arc<Mutex<Vec<u8>>>);
    impl std::io::Write for Output {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0.lock().write(bytes)
        }
        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }
    let output = Output::default();
    let writer = output.clone();
    let subscriber = tracing_subscriber::fmt().with_ansi(false).with_writer(move || writer.clone()).finish();
    // While tracing knows of one subscriber alone, it lets the first thread at a span decide whether any thread wants that span.
    let _second = tracing::Dispatch::new(tracing_subscriber::fmt().finish());
    let _default = tracing::subscriber::set_default(subscriber);
    let speak = async |(): (), _| {
        tokio::task::yield_now().await;
        tracing::info!("spoken");
        Ok(())
    };
    let (client, _server) = served(Service::new().method("first", speak).method("second", speak)).await;
    tokio::try_join!(client.call::<()>("first", &()), client.call::<()>("second", &())).unwrap();
    let text = String::from_utf8(output.0.lock().clone()).unwrap();
    for method in ["first", "second"] {
        let span = format!(" call{{method=\"{method}\" client=");
        assert_eq!(text.lines().filter(|line| line.contains(&span) && line.ends_with("spoken")).count(), 1, "{text}");
    }
}

/// Each method fails with `source`'s error, after that has been put in the wrapper that the method is named after.
fn wrapping<E: StdError + Send + Sync + 'static, F: Future<Output = Result<(), E>> + Send + 'static>(
    source: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> Service<impl Clone + Send + Sync + 'static> {
    let declared = Method::<(), ()>::new;
    Service::with_state(source)
        .handle(declared("itself"), async |(), it| Ok(it.state()().await?))
        .handle(declared("anyhow"), async |(), it| Ok(it.state()().await.map_err(anyhow::Error::from)?))
        .handle(declared("box"), async |(), it| Ok(it.state()().await.map_err(Box::<dyn StdError>::from)?))
        .handle(declared("shared box"), async |(), it| Ok(it.state()().await.map_err(BoxError::from)?))
        .method("bare itself", async |(): (), it| Ok(it.state()().await?))
        .method("bare anyhow", async |(): (), it| Ok(it.state()().await.map_err(anyhow::Error::from)?))
        .method("bare box", async |(): (), it| Ok(it.state()().await.map_err(Box::<dyn StdError>::from)?))
        .handle(declared("context"), async |(), it| Ok(it.state()().await.context("no luck")?))
        .method("bare context", async |(): (), it| Ok(it.state()().await.context("no luck")?))
}

const WRAPPERS: [&str; 7] = ["itself", "anyhow", "box", "shared box", "bare itself", "bare anyhow", "bare box"];

#[tokio::test]
async fn a_question_mark_takes_any_kind_of_error() {
    let (client, _server) = served(wrapping(async || Err(std::io::Error::other("disk full")))).await;
    for method in WRAPPERS {
        let error = client.call::<()>(method, &()).await.unwrap_err();
        assert_eq!(error.remote(), Some(&RemoteError::new("disk full")), "{method}");
    }
}

#[tokio::test]
async fn a_gateway_passes_the_original_error_on_unless_it_adds_a_context() {
    let (next, _origin) = served(four_shapes()).await;
    let source = move || {
        let next = next.clone();
        async move { next.method(FAIL).call("").await }
    };
    let (client, _gateway) = served(wrapping(source)).await;
    for method in WRAPPERS {
        let error = client.call::<()>(method, &()).await.unwrap_err();
        let remote = error.remote().unwrap();
        assert_eq!((remote, remote.details().unwrap()), (&over_quota(), Some(30)), "{method}");
    }
    for method in ["context", "bare context"] {
        assert_eq!(client.call::<()>(method, &()).await.unwrap_err().remote(), Some(&RemoteError::new("no luck")));
    }
}

#[tokio::test]
async fn a_remote_error_keeps_its_code_inside_anyhow() {
    let thrown = || Err::<(), _>(anyhow::Error::msg(over_quota()));
    let service = Service::new()
        .handle(FAIL, move |_, _| async move { Ok(thrown()?) })
        .method("bare", move |_: String, _| async move { Ok(thrown()?) })
        .method("context", move |_: String, _| async move { Ok(thrown().context("no luck")?) });
    let (client, _server) = served(service).await;
    assert_eq!(client.call::<()>("context", "").await.unwrap_err().remote(), Some(&RemoteError::new("no luck")));
    for method in ["fail", "bare"] {
        assert_eq!(client.call::<()>(method, "").await.unwrap_err().remote(), Some(&over_quota()), "{method}");
    }
}

#[tokio::test]
async fn items_as_a_stream_end_after_an_error() {
    let break_off = async |(): (), mut to: ItemSender<u32>, _| {
        to.send(&1).await?;
        Err(over_quota())
    };
    let (client, _server) = served(four_shapes().stream("break off", break_off)).await;
    let all: Vec<_> = in_time(client.stream::<u32>("break off", &()).unwrap().collect()).await;
    assert!(matches!(&all[..], [Ok(1), Err(error)] if error.remote() == Some(&over_quota())), "{all:?}");
    let all: Vec<_> = in_time(client.stream::<u8>("repeat", &[1, 256, 3]).unwrap().collect()).await;
    assert!(matches!(&all[..], [Ok(1), Err(error)] if error.kind() == ErrorKind::Protocol), "{all:?}");
}

#[tokio::test]
async fn a_handles_headers_are_asked_for_each_call_and_yield_to_the_calls_own() {
    let echo = async |(): (), context: CallContext| Ok(format!("{:?}", context.headers()));
    let (plain, _server) = served(Service::new().method("echo", echo)).await;
    let serial = AtomicU32::new(0);
    let client =
        plain.clone().with_headers(move || [("a", serial.fetch_add(1, SeqCst).to_string()), ("b", "x".into())]);
    assert_eq!(client.call::<String>("echo", &()).await.unwrap(), r#"{"a": "0", "b": "x"}"#);
    let overridden: String = client.clone().method("echo").header("b", "own").call(&()).await.unwrap();
    assert_eq!(overridden, r#"{"a": "1", "b": "own"}"#);
    assert_eq!(plain.call::<String>("echo", &()).await.unwrap(), "{}");
}

/// Its methods hand their contexts out. `hang` never returns, and `return` does at once.
async fn lending_contexts() -> (RpcClient, RpcServer, mpsc::UnboundedReceiver<CallContext>) {
    let (lend, contexts) = mpsc::unbounded_channel();
    let hang = move |context: CallContext| lend.send(context).unwrap();
    let quick = hang.clone();
    let service = Service::new()
        .method("hang", move |(): (), context| {
            hang(context);
            pending::<Result<(), RemoteError>>()
        })
        .method("return", move |(): (), context| {
            quick(context);
            async { Ok(()) }
        });
    let (client, server) = served(service).await;
    (client, server, contexts)
}

#[tokio::test]
async fn a_child_call_is_cancelled_with_its_parent() {
    let (client, _server, mut contexts) = lending_contexts().await;
    let parent_call = start(client.call::<()>("hang", &())).await;
    let parent = contexts.recv().await.unwrap();
    let child_call = start(client.method("hang").parent(&parent).call::<()>(&())).await;
    let child = contexts.recv().await.unwrap();
    assert_eq!(child.deadline(), None);
    drop(parent_call);
    assert_eq!(in_time(child_call).await.unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(in_time(child.aborted()).await.kind(), ErrorKind::Closed);
    let late = client.method("return").parent(&parent).call::<()>(&()).await;
    assert!(late.unwrap_err().kind() == ErrorKind::Closed && contexts.is_empty());
}

#[tokio::test]
async fn a_child_call_has_the_earlier_of_its_own_deadline_and_its_parents() {
    let (client, _server, mut contexts) = lending_contexts().await;
    let hours = |count: u64| Duration::from_secs(3600 * count);
    let _parent_call = start(client.method("hang").timeout(hours(2)).call::<()>(&())).await;
    let parent = contexts.recv().await.unwrap();
    for (own, expected) in [(1, 1), (3, 2)] {
        client.method("return").timeout(hours(own)).parent(&parent).call::<()>(&()).await.unwrap();
        let left = contexts.recv().await.unwrap().deadline().unwrap() - Instant::now();
        assert!(left <= hours(expected) && left > hours(expected) - PATIENCE, "{left:?}");
    }
}

#[tokio::test]
async fn a_child_call_times_out_with_its_parent() {
    let (client, _server, mut contexts) = lending_contexts().await;
    // A call whose time is up before it starts has no context to hand out, so the time grows until one does.
    let mut timeout = Duration::from_millis(50);
    let parent = loop {
        let call = client.method("hang").timeout(timeout).call::<()>(&());
        let family = async {
            let parent = contexts.recv().await.unwrap();
            (client.method("hang").parent(&parent).call::<()>(&()).await, parent)
        };
        match tokio::join!(call, tokio::time::timeout(4 * timeout, family)) {
            (own, Ok((child, parent))) => {
                assert_eq!([own, child].map(|it| it.unwrap_err().kind()), [ErrorKind::TimedOut; 2]);
                break parent;
            }
            _ => timeout *= 2,
        }
        assert!(timeout < PATIENCE);
    };
    parent.aborted().await;
    let late = client.method("return").parent(&parent).call::<()>(&()).await;
    assert_eq!(late.unwrap_err().kind(), ErrorKind::TimedOut);
}

#[tokio::test]
async fn a_child_call_outlives_a_parent_that_has_returned() {
    let (gate, log) = (Arc::new(Semaphore::new(0)), Log::default());
    let (next, _origin) = served(holding(&gate).layer(logging("origin", &log))).await;
    let (lend, mut contexts) = mpsc::unbounded_channel();
    let read_all = move |mut items: Items<()>, context: CallContext| {
        lend.send(context).unwrap();
        async move { Ok(items.try_next().await?) }
    };
    let (client, _gateway) = served(Service::new().method("read", read_all)).await;
    let (request, reply) = client.method("read").call_with_items::<(), ()>().unwrap();
    let parent = contexts.recv().await.unwrap();
    let child_call = start(next.method("hold").parent(&parent).call::<()>(&())).await;
    until(|| !log.lock().is_empty()).await;
    request.finish();
    reply.value().await.unwrap();
    parent.aborted().await;
    assert_eq!(next.method(LENGTH).parent(&parent).call("late").await.unwrap(), 4);
    gate.add_permits(1);
    child_call.await.unwrap();
}

#[tokio::test]
async fn a_deadline_counts_from_arrival_while_the_servers_thread_is_busy() {
    let (gate, deadline) = (Arc::new(std::sync::Barrier::new(2)), Arc::new(Mutex::new(None)));
    let service = Service::with_state((gate.clone(), deadline.clone()))
        .method("block", async |(): (), context| {
            context.state().0.wait();
            context.state().0.wait();
            Ok(())
        })
        .method("note", async |(): (), context| {
            *context.state().1.lock() = context.deadline();
            Ok(())
        });
    let ((tell, told), (stop, stopped)) = (oneshot::channel(), oneshot::channel::<()>());
    let serving = std::thread::spawn(move || {
        tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
            let manager = manager();
            let server = RpcServer::listen(&manager, free_port(0), service, ServeOptions::default()).await.unwrap();
            tell.send((server.address().clone(), manager)).unwrap();
            stopped.await.ok();
        });
    });
    let pass_gate = async || {
        let gate = gate.clone();
        tokio::task::spawn_blocking(move || gate.wait()).await.unwrap()
    };
    let (address, owner) = told.await.unwrap();
    let client = RpcClient::connect(&manager(), address, ConnectOptions::default()).await.unwrap();
    let blocking = start(client.call::<()>("block", &())).await;
    pass_gate().await;
    let received = owner.stats().messages_received;
    let noting = start(client.method("note").timeout(PATIENCE).call::<()>(&())).await;
    until(|| owner.stats().messages_received > received).await;
    let arrived_by = Instant::now();
    // This is the time that the call spends in the queue, which its deadline must not be put off by.
    tokio::time::sleep(Duration::from_millis(50)).await;
    pass_gate().await;
    tokio::try_join!(blocking, noting).unwrap();
    assert!(deadline.lock().unwrap() <= arrived_by + PATIENCE);
    drop(stop);
    serving.join().unwrap();
}

#[tokio::test]
async fn a_servers_idle_time_is_not_taken_from_a_deadline() {
    const IDLE: Duration = Duration::from_millis(600);
    let (client, _server, mut contexts) = lending_contexts().await;
    tokio::time::sleep(IDLE).await;
    let began = Instant::now();
    client.method("return").timeout(PATIENCE).call::<()>(&()).await.unwrap();
    let early_by = (began + PATIENCE).saturating_duration_since(contexts.recv().await.unwrap().deadline().unwrap());
    assert!(early_by < IDLE / 10 + began.elapsed(), "{early_by:?}");
}

#[tokio::test]
async fn both_ends_count_calls() {
    let gate = Arc::new(Semaphore::new(0));
    let (client, server) = served_with(holding(&gate), ServeOptions::default().max_concurrent_calls(1)).await;
    client.method(LENGTH).call("").await.unwrap();
    client.call::<()>("length", &1).await.unwrap_err();
    let calls = [start(client.call::<()>("hold", &())).await, start(client.call::<()>("hold", &())).await];
    until(|| server.stats().methods["hold"].running == 1).await;
    let (theirs, ours) = (server.stats(), client.stats());
    assert_eq!((theirs.clients, ours.waiting, ours.servers.len()), (1, 1, 1));
    assert_eq!(Vec::from_iter(theirs.methods.into_values().map(counted)), [[1, 0, 0, 0], [0, 0, 1, 1]]);
    let status = &ours.servers[0];
    assert_eq!((status.address.port(), counted(status.calls)), (server.address().port(), [1, 0, 1, 1]));
    assert!(status.is_connected && status.is_ready && status.last_error.is_none());

    gate.add_permits(2);
    for call in calls {
        call.await.unwrap();
    }
    assert_eq!((client.stats().waiting, counted(client.stats().servers[0].calls)), (0, [0, 0, 3, 1]));
    client.close().await;
    until(|| server.stats().clients == 0).await;
    assert_eq!(counted(server.stats().methods["hold"]), [0, 0, 2, 0]);
}

#[tokio::test]
async fn a_close_reports_the_calls_that_it_gave_up() {
    let (client, server, mut contexts) = lending_contexts().await;
    let call = start(client.call::<()>("hang", &())).await;
    contexts.recv().await.unwrap();
    assert_eq!(server.close_within(Duration::from_millis(10)).await.aborted_calls, 1);
    assert_eq!(call.await.unwrap_err().kind(), ErrorKind::Reset);
}
