import { EventEmitter } from 'node:events'
import type { Acceptor } from '../api/acceptor'
import { amount, dataOf, deadlineOf, flag, optional, optionsOf, viewsOf } from '../common/checks'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { emitSafely } from '../common/emitters'
import { errorAt } from '../common/errors'
import { type Deferred, deferredSend, RESOLVED, rejectedSend } from '../common/promises'
import type { Address, Data, Deadline, ListenOptions } from '../common/types'
import { Body } from '../frames/body'
import type { Clock } from '../frames/link'
import { MAX_PAYLOAD_BYTES } from '../frames/wire'
import type { Driver } from '../runtime/driver'
import { KeepAlive } from '../runtime/keep-alive'
import { Dispatcher } from '../topics/dispatcher'
import { PublisherSession } from '../topics/publisher-session'
import type { Topic, TopicFilter } from '../topics/types'
import { closeBy } from './closing'
import { CLOCK } from './connection-link'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternListener } from './pattern-listener'

const DEFAULT_SLOW_TIMEOUT_MS = 10_000
/** An awaited loop that never has to wait asks this often whether timers are overdue. Asking reads the clock. */
const PUBLISHES_PER_CHECK = 32

type FilterEvent = [filter: TopicFilter, subscriber: Address]

/** After this thread has been blocked, a timer fires before the credit that came meanwhile has been seen. */
function pollingClock(driver: Driver): Clock {
  const after = (ms: number, action: () => void) => {
    let isCancelled = false
    const cancel = CLOCK.after(ms, () => driver.soon(() => (isCancelled ? undefined : action())))
    return () => {
      isCancelled = true
      cancel()
    }
  }
  return { now: CLOCK.now, after }
}

/**
 * Only subscribers that asked for a topic are sent it. A subscriber that leaves or dies never fails a publish.
 *
 * @example
 * const publisher = await Publisher.listen('0.0.0.0:9000')
 * await publisher.publish('hits', new Uint32Array([1, 2, 3]))
 */
export class Publisher
  extends EventEmitter<{ subscribe: FilterEvent; unsubscribe: FilterEvent }>
  implements AsyncDisposable
{
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  /** The address of each rail. */
  readonly addresses: readonly Address[]
  readonly #owners: PatternOptions['manager']['owners']
  readonly #driver: Driver
  readonly #dispatcher: Dispatcher
  readonly #listener: PatternListener<PublisherSession>
  readonly #keepAlive: KeepAlive
  /** For each publish that waits for room, the function that fails it. */
  readonly #waiting = new Set<(reason: unknown) => void>()
  #publishes = 0
  #closing: Promise<void> | undefined
  #onIdle = nothing

  private constructor({ manager }: PatternOptions, acceptor: Acceptor, slowTimeoutMs: number) {
    super()
    this.addresses = acceptor.addresses
    this.address = acceptor.addresses[0]
    this.#owners = manager.owners.add(this)
    this.#driver = acceptor.driver
    this.#keepAlive = new KeepAlive(acceptor.driver)
    this.#dispatcher = new Dispatcher(this.address, pollingClock(acceptor.driver), slowTimeoutMs || Infinity)
    this.#listener = new PatternListener(acceptor, (link) => {
      return new PublisherSession(link, this.#dispatcher, (change, filters) => {
        for (const filter of filters) emitSafely(this, change, structuredClone(filter), link.remoteAddress)
      })
    })
  }

  /**
   * After `slowSubscriberTimeoutMs` (default 10,000; 0 is never) with no progress, a 'wait' subscription is treated as
   * 'drop' until it has caught up.
   */
  static async listen(
    address: Rails,
    options?: Shared<ListenOptions> & { slowSubscriberTimeoutMs?: number | undefined },
  ): Promise<Publisher> {
    const checked = patternOptions(options, Pattern.Topics, ['slowSubscriberTimeoutMs'])
    const slowTimeoutMs = optional(checked.options, 'slowSubscriberTimeoutMs', amount) ?? DEFAULT_SLOW_TIMEOUT_MS
    return new Publisher(checked, await PatternListener.listen(address, checked), slowTimeoutMs)
  }

  /**
   * Copies, waiting for the topic's 'wait' subscriptions to have room. Resolves when `data` may be reused. Calls on one
   * topic keep their order, awaited or not.
   */
  publish(topic: Topic, data: Data, options?: Deadline): Promise<void> {
    try {
      const deadline = options === undefined ? undefined : deadlineOf(options)
      deadline?.signal?.throwIfAborted()
      const body = this.#borrow(data)
      const isPublished = this.#dispatcher.tryPublish(topic, body)
      if (isPublished) return this.#yieldIfOverdue()
      const published = deferredSend()
      this.#wait(topic, body, deadline ?? {}, published.resolve, published.reject)
      return published.promise
    } catch (error) {
      return rejectedSend(error)
    }
  }

  /** To all of the topic's subscriptions or, returning false, to none. Throws where `publish` would reject. */
  tryPublish(topic: Topic, data: Data): boolean {
    return this.#dispatcher.tryPublish(topic, this.#borrow(data))
  }

  /**
   * Views of a Region go uncopied to 'wait' subscriptions; the others share one copy. Resolves when `data` may be reused.
   * A subscriber that holds that up, and takes nothing for `slowSubscriberTimeoutMs`, is disconnected.
   */
  publishZeroCopy(topic: Topic, data: ArrayBufferView | readonly ArrayBufferView[]): Promise<void> {
    try {
      const [parts, released] = [viewsOf(data), deferredSend()]
      const body = this.#checked(new Body(parts, [], parts, () => this.#resolveInTurn(released)))
      const isPublished = this.#dispatcher.tryPublish(topic, body)
      if (isPublished) body.release()
      else this.#wait(topic, body, {}, () => body.release(), released.reject)
      return released.promise
    } catch (error) {
      return rejectedSend(error)
    }
  }

  #borrow(data: Data): Body {
    const bytes = data instanceof Uint8Array ? data : dataOf(data)
    return this.#checked(Body.borrowing(Array.isArray(bytes) ? bytes : [bytes]))
  }

  #checked(body: Body): Body {
    if (this.#closing) throw errorAt(this.address, 'ERR_CLOSED', 'the publisher is closed')
    if (body.length > MAX_PAYLOAD_BYTES)
      throw errorAt(this.address, 'EMSGSIZE', `a message may have 2 GiB, not ${body.length} bytes`)
    return body
  }

  /** A loop of resolved promises never reaches a timer, or hears of a new subscriber. */
  #yieldIfOverdue(): Promise<void> {
    this.#publishes++
    if (this.#publishes % PUBLISHES_PER_CHECK !== 0) return RESOLVED
    return this.#driver.shouldYield() ? new Promise((resolve) => this.#driver.soon(resolve)) : RESOLVED
  }

  #resolveInTurn({ resolve }: Deferred<void>): void {
    void this.#yieldIfOverdue().then(resolve)
  }

  #wait(topic: Topic, body: Body, deadline: Deadline, done: () => void, reject: (reason: unknown) => void): void {
    if (deadline.timeoutMs === 0) throw timedOut(this.address, 'publish', 0)
    const leave = () => {
      stopWatching()
      this.#waiting.delete(fail)
      this.#keepAlive.set(this.#waiting.size > 0)
      if (this.#waiting.size === 0) this.#onIdle()
    }
    const fail = (reason: unknown) => {
      reject(reason)
      withdraw()
      leave()
    }
    const withdraw = this.#dispatcher.wait(topic, body, (error) => {
      if (error) reject(error)
      else done()
      leave()
    })
    const stopWatching = watchDeadline(deadline, this.address, 'publish', fail)
    this.#waiting.add(fail)
    this.#keepAlive.set(true)
  }

  /** The subscriptions that a publish would reach. */
  subscriberCount(topic: Topic): number {
    return this.#dispatcher.subscriberCount(topic)
  }

  /**
   * For each subscriber, the messages that it has been sent and those that it has missed. `queuedBytes` is what waits
   * for it here, and what is unread in those of its queues that are full.
   */
  stats(): { subscribers: { remoteAddress: Address; delivered: number; dropped: number; queuedBytes: number }[] } {
    const subscribers = [...this.#listener.sessions].map(([{ delivered, dropped, queuedBytes }, { remoteAddress }]) => {
      return { remoteAddress, delivered, dropped, queuedBytes }
    })
    return { subscribers }
  }

  /**
   * Delivers what was published, then closes. With `end`, the feed is over: subscriptions end, and nobody redials. A
   * subscriber that takes nothing for 10,000 ms is given up like one that has died. At a deadline, it gives up on
   * everything and rejects.
   */
  async close(options?: Deadline & { end?: boolean | undefined }): Promise<void> {
    const deadline = deadlineOf(options, 'end')
    const isFeedOver = optional(optionsOf(options), 'end', flag) ?? false
    this.#closing ??= this.#listener.close(() => {
      this.#dispatcher.limitSlowTimeout(DEFAULT_SLOW_TIMEOUT_MS)
      this.#onIdle = () => queueMicrotask(() => this.#finishSessions(isFeedOver))
      if (this.#waiting.size === 0) this.#finishSessions(isFeedOver)
    })
    const late = await closeBy(this.#closing, deadline, this.address, (cause) => {
      const reason = errorAt(this.address, 'ERR_CLOSED', 'the publisher was closed before it had delivered', { cause })
      this.#onIdle = nothing
      // The newest first, so that none takes the place of one that has failed.
      for (const fail of [...this.#waiting].reverse()) fail(reason)
      this.#listener.destroySessions(reason)
    })
    this.#owners.delete(this)
    if (late) throw late.reason
  }

  #finishSessions(isFeedOver: boolean): void {
    for (const [session, { state }] of this.#listener.sessions) {
      state.destroyIfStalled()
      session.finish(isFeedOver)
    }
  }

  /** Lets the publisher keep the process alive, as it does by default. */
  ref(): this {
    this.#listener.setRef(true)
    return this
  }

  /** Lets the process exit while no publish waits. */
  unref(): this {
    this.#listener.setRef(false)
    return this
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
