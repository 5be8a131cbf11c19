import type { Acceptor } from '../api/acceptor'
import { deadlineOf, integer, optional } from '../common/checks'
import { UNREF_CLOCK } from '../common/clock'
import { nothing } from '../common/deadline'
import { errorAt, rangeError } from '../common/errors'
import type { Address, Deadline, ListenOptions } from '../common/types'
import type { CallContext } from '../rpc/call-context'
import { DEFAULT_LIMITS, MAX_CONCURRENT_CALLS } from '../rpc/places'
import { methodsOf, ServerSession, type ServerTerms } from '../rpc/server-session'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternListener } from './pattern-listener'

type Method = { method(request: unknown, context: CallContext): unknown }['method']

/**
 * The methods are a plain object's own properties; a class instance, whose helpers would be exposed, is a TypeError. One
 * returns a value or a promise of one, or else an async iterable, which is pulled only as fast as the caller reads. A
 * caller that passes an async iterable streams it to the method likewise.
 */
export type Service<S> = { [M in keyof S]: Method }

/**
 * Serves a service's methods to any number of {@link RpcClient}s.
 *
 * @example
 * const server = await RpcServer.listen('0.0.0.0:9000', { add: ([a, b]: [number, number]) => a + b })
 */
export class RpcServer implements AsyncDisposable {
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  /** The address of each rail. */
  readonly addresses: readonly Address[]
  readonly #owners: PatternOptions['manager']['owners']
  readonly #listener: PatternListener<ServerSession>
  #closing: Promise<void> | undefined
  #abortedCalls = 0

  private constructor({ manager }: PatternOptions, acceptor: Acceptor, terms: ServerTerms) {
    this.addresses = acceptor.addresses
    this.address = acceptor.addresses[0]
    this.#owners = manager.owners.add(this)
    this.#listener = new PatternListener(
      acceptor,
      (link) => new ServerSession(link, link.connection, terms, UNREF_CLOCK),
    )
  }

  /**
   * `maxConcurrentCalls`, from 1 to 65,536, is how many methods may run for one connection. Further calls wait at the
   * caller. Without it, each method has a limit of its own, so that none shuts out another: 1,024 calls and 65,536 open
   * streams. A call that its caller has given up then no longer counts.
   */
  static async listen<S extends Service<S>>(
    address: Rails,
    service: S,
    options?: Shared<ListenOptions> & { maxConcurrentCalls?: number | undefined },
  ): Promise<RpcServer> {
    const checked = patternOptions(options, Pattern.Calls, ['maxConcurrentCalls'])
    const limit = optional(checked.options, 'maxConcurrentCalls', integer)
    if (limit !== undefined && (limit < 1 || limit > MAX_CONCURRENT_CALLS))
      throw rangeError(`maxConcurrentCalls must be from 1 to ${MAX_CONCURRENT_CALLS}, not ${limit}`)
    const terms = { ...methodsOf(service), maxConcurrentCalls: limit ?? DEFAULT_LIMITS, maxBytes: checked.maxBytes }
    return new RpcServer(checked, await PatternListener.listen(address, checked), terms)
  }

  /**
   * Takes no new calls, and waits for those under way. Clients with another server see no call fail. At the deadline, by
   * default 10,000 ms in all, it aborts the rest, and their callers get ECONNRESET. `abortedCalls` is how many those
   * were. If the default deadline has cost any call, that is also a process warning.
   */
  async close(options?: Deadline): Promise<{ abortedCalls: number }> {
    const deadline = deadlineOf(options)
    const listener = this.#listener
    this.#closing ??= listener.close(() => {
      for (const session of listener.sessions.keys()) session.drain()
    })
    await closeBy(this.#closing, deadline, this.address, (cause) => {
      for (const session of listener.sessions.keys()) this.#abortedCalls += session.countUnanswered()
      listener.destroySessions(errorAt(this.address, 'ERR_CLOSED', 'the server has closed', { cause }))
      if (this.#abortedCalls === 0 || deadline.timeoutMs !== undefined || deadline.signal?.aborted) return
      const advice = 'give `close` a longer timeoutMs to let them finish'
      process.emitWarning(
        `the server at ${this.address} has aborted ${this.#abortedCalls} of its calls; ${advice}`,
        'WeftWarning',
      )
    })
    this.#owners.delete(this)
    return { abortedCalls: this.#abortedCalls }
  }

  /** Lets the server keep the process alive, as it does by default. */
  ref(): this {
    this.#listener.setRef(true)
    return this
  }

  /** Lets the process exit while it listens or has clients. */
  unref(): this {
    this.#listener.setRef(false)
    return this
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().then(nothing, nothing)
  }
}
