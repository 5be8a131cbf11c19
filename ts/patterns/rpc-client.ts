import { EventEmitter } from 'node:events'
import { addressesOf, deadlineOf, flag, optional, optionsOf, refuseMisplaced, text, wrongType } from '../common/checks'
import { UNREF_CLOCK } from '../common/clock'
import { nothing } from '../common/deadline'
import { CALL, isTraced } from '../common/diagnostics'
import { emitSafely } from '../common/emitters'
import { errorAt, rangeError } from '../common/errors'
import { deferred } from '../common/promises'
import type { Address, ConnectOptions, Deadline } from '../common/types'
import { Balancer } from '../rpc/balancer'
import type { CallTerms, ClientCall } from '../rpc/client-call'
import { closeSource } from '../rpc/sources'
import { encodeHeaders, isAsyncIterable } from '../rpc/wire'
import { releaseLent } from '../values/lend'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternDialler } from './pattern-dialler'

/** Settings for one call. */
export interface CallOptions extends Deadline {
  /** For trace context and the like. Up to 8 KiB. */
  headers?: Record<string, string> | undefined
  /**
   * If its connection is lost before any streamed item has moved, run it again, up to 3 times. Otherwise a call runs at
   * most once.
   */
  idempotent?: boolean | undefined
}

type ResultOf<F> = F extends (...args: never[]) => infer Result ? Awaited<Result> : never
type ItemOf<F> = ResultOf<F> extends AsyncIterable<infer Item> ? Item : unknown
/** A method that only throws returns `never`, and is no stream. */
type IsStream<F> =
  unknown extends ResultOf<F>
    ? boolean
    : [ResultOf<F>] extends [never]
      ? false
      : ResultOf<F> extends AsyncIterable<unknown>
        ? true
        : false
type NameOf<S, Streams> = { [M in keyof S & string]: Streams extends IsStream<S[M]> ? M : never }[keyof S & string]
type ArgumentsOf<F> = F extends (...args: infer Given) => unknown
  ? Given extends []
    ? [request?: undefined, options?: CallOptions]
    : undefined extends Given[0]
      ? [request?: Given[0], options?: CallOptions]
      : [request: Given[0], options?: CallOptions]
  : never
type AnyService = Record<string, (request: unknown) => unknown>

const NO_TERMS: CallTerms = {}

function serversOf(to: unknown, options: unknown): ReturnType<typeof addressesOf>[] {
  if (typeof to !== 'object' || to === null || !('servers' in to)) return [addressesOf(to, options)]
  refuseMisplaced(to, options)
  if (!Array.isArray(to.servers)) throw wrongType('servers', 'an array', to.servers)
  if (to.servers.length === 0) throw rangeError('servers must name at least one')
  return Array.from(to.servers, (server) => addressesOf(server, options))
}

function termsOf(options: unknown): CallTerms {
  const { timeoutMs, signal } = deadlineOf(options, 'headers', 'idempotent')
  const given = optionsOf(options)
  const headers = given.headers === undefined ? undefined : encodeHeaders(given.headers)
  return { timeoutMs, signal, headers, isIdempotent: optional(given, 'idempotent', flag) }
}

/** A stream whose first step throws. */
async function* failing(error: unknown): AsyncGenerator<never> {
  yield await Promise.reject(error)
}

/**
 * Calls run side by side: a large, slow, unread or abandoned one holds up no other. Each goes to the connected server
 * with the fewest under way. Lost servers are redialled until `close`. With none connected, a call waits for one until
 * its deadline, or for 10,000 ms if it has none.
 *
 * A request, reply or item is a value: undefined, null, a boolean, number, bigint (128 bits), string, Date, array, plain
 * object, Map, Set, ArrayBuffer, typed array or Buffer. It is taken as it stands when it is passed or returned, unless it is lent.
 *
 * A call rejects with
 * - ERR_REMOTE if the method threw, or its reply cannot be sent: `cause` is a `RemoteError`, with that error's `name`,
 *   `message`, `code` and `details`;
 * - ERR_OVERLOADED if it has not run, as the server holds too many of the method's calls, such as given-up ones that still run;
 * - ERR_NO_METHOD if there is none of that name, or it streams where `call` was used, or the reverse;
 * - ERR_UNAVAILABLE if it was never sent, as no server was connected in time: `cause` is the last dial's error;
 * - ETIMEDOUT if its own deadline passed otherwise;
 * - ECONNRESET if its connection was lost, and it may have run. A call that had not left goes to another connection.
 *
 * @example
 * const client = await RpcClient.connect<typeof service>('127.0.0.1:9000')
 * const sum = await client.call('add', [1, 2])
 */
export class RpcClient<S = AnyService>
  extends EventEmitter<{ connect: [server: Address]; disconnect: [server: Address] }>
  implements AsyncDisposable
{
  readonly #owners: PatternOptions['manager']['owners']
  readonly #dialler: PatternDialler
  readonly #balancer: Balancer
  #closing: Promise<void> | undefined
  #onIdle = nothing

  private constructor(to: unknown, options: PatternOptions) {
    super()
    this.#owners = options.manager.owners
    this.#balancer = new Balancer(UNREF_CLOCK, {
      lastError: () => this.#dialler.lastError,
      handleBusy: (isBusy) => {
        this.#dialler.setBusy(isBusy)
        if (!isBusy) this.#onIdle()
      },
    })
    this.#dialler = new PatternDialler(serversOf(to, options), options, {
      startSession: (link, observer) => this.#balancer.addSession(link, options.maxBytes, observer).multiplexer,
      announce: (event, server) => emitSafely(this, event, server),
    })
  }

  /** Resolves once one server is connected. The 'connect' event is for later connections. */
  static async connect<S = AnyService>(
    to: Rails | { servers: readonly Rails[] },
    options?: Shared<ConnectOptions>,
  ): Promise<RpcClient<S>> {
    const checked = patternOptions(options, Pattern.Calls)
    const client = new RpcClient<S>(to, checked)
    await client.#dialler.connect()
    client.#owners.add(client)
    return client
  }

  /** For a method that returns a value. */
  call<M extends NameOf<S, false>>(method: M, ...args: ArgumentsOf<S[M]>): Promise<ResultOf<S[M]>>
  call(method: string, request?: unknown, options?: CallOptions): Promise<unknown> {
    try {
      const call = this.#prepare(method, request, false, options)
      const reply = call.reply()
      this.#balancer.start(call)
      return reply
    } catch (error) {
      return Promise.reject(error)
    }
  }

  /** For a method that returns an async iterable. The call starts at once, and `break` cancels it. */
  stream<M extends NameOf<S, true>>(method: M, ...args: ArgumentsOf<S[M]>): AsyncIterableIterator<ItemOf<S[M]>>
  stream(method: string, request?: unknown, options?: CallOptions): AsyncIterableIterator<unknown> {
    try {
      const call = this.#prepare(method, request, true, options)
      const items = call.replyItems()
      this.#balancer.start(call)
      return items
    } catch (error) {
      return failing(error)
    }
  }

  #prepare(method: string, request: unknown, expectsStream: boolean, options: CallOptions | undefined): ClientCall {
    if (!isTraced(CALL))
      return this.#balancer.prepare(method, request, expectsStream, this.#check(method, request, options))
    const [context, outcome] = [{ method, request, headers: { ...options?.headers } }, deferred<unknown>()]
    let prepared!: { call: ClientCall } | { error: unknown }
    // A subscriber to `start` may add headers, so the call is prepared inside the trace.
    const prepare = async () => {
      try {
        const terms = this.#check(method, request, options, context.headers)
        prepared = { call: this.#balancer.prepare(method, request, expectsStream, terms) }
        prepared.call.outcome = outcome
      } catch (error) {
        prepared = { error }
        outcome.reject(error)
      }
      return outcome.promise
    }
    CALL.tracePromise(prepare, context).catch(nothing)
    if ('error' in prepared) throw prepared.error
    return prepared.call
  }

  /** If it throws, it has let go of the request. */
  #check(method: string, request: unknown, options: unknown, tracedHeaders?: object): CallTerms {
    try {
      text('method', method)
      const terms = options === undefined ? NO_TERMS : termsOf(options)
      if (terms.signal?.aborted) throw terms.signal.reason
      if (this.#closing) throw errorAt(this.#balancer.address, 'ERR_CLOSED', 'the client is closed')
      return tracedHeaders ? { ...terms, headers: encodeHeaders(tracedHeaders) } : terms
    } catch (error) {
      if (isAsyncIterable(request)) void closeSource(request)
      else releaseLent(request)
      throw error
    }
  }

  /**
   * Takes no new calls, and waits for those under way. At the deadline, by default 10,000 ms in all, the rest reject
   * with ERR_CLOSED, and it resolves.
   */
  async close(options?: Deadline): Promise<void> {
    const deadline = deadlineOf(options)
    const { address } = this.#balancer
    this.#closing ??= this.#closeWhenIdle()
    await closeBy(this.#closing, deadline, address, (cause) => {
      const reason = errorAt(address, 'ERR_CLOSED', 'the client was closed before the call had finished', { cause })
      void this.#dialler.stop()
      this.#balancer.failAll(reason)
      this.#dialler.destroy(reason)
    })
    this.#owners.delete(this)
  }

  async #closeWhenIdle(): Promise<void> {
    const idle = deferred<void>()
    this.#onIdle = idle.resolve
    if (this.#balancer.unsettledCalls > 0) await idle.promise
    const closed = this.#dialler.stop()
    this.#dialler.finish()
    await closed
  }

  /** Lets the client keep the process alive, as it does by default. */
  ref(): this {
    this.#dialler.setRef(true)
    return this
  }

  /** Lets the process exit while no call is under way. */
  unref(): this {
    this.#dialler.setRef(false)
    return this
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
