import { EventEmitter } from 'node:events'
import type { Acceptor } from '../api/acceptor'
import { Body } from '../channels/body'
import { MAX_PAYLOAD_BYTES } from '../channels/wire'
import { amount, dataOf, deadlineOf, flag, optional, optionsOf, viewsOf } from '../common/checks'
import { UNREF_CLOCK } from '../common/clock'
import { nothing, timedOut, watchDeadline } from '../common/deadline'
import { emitSafely } from '../common/emitters'
import { errorAt, type WeftError } from '../common/errors'
import { type Deferred, deferredSend, RESOLVED, rejectedSend } from '../common/promises'
import type { Address, Data, Deadline, ListenOptions, SecureContext } from '../common/types'
import { KeepAlive } from '../runtime/keep-alive'
import { Pacer } from '../runtime/pacer'
import { Dispatcher } from '../topics/dispatcher'
import { PublisherSession, type SubscriberObserver } from '../topics/publisher-session'
import { LONG_HOLD_MS } from '../topics/subscriber-watch'
import type { Topic, TopicFilter } from '../topics/types'
import { checkTopic } from '../topics/wire'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternListener } from './pattern-listener'
import { NativeStager } from './stager'

type FilterEvent = [filter: TopicFilter, subscriber: Address]

/**
 * Only subscribers that asked for a topic are sent it. A subscriber that leaves or dies never fails a publish. 'rejected' tells
 * of a caller that failed its handshake.
 *
 * @example
 * const publisher = await Publisher.listen('0.0.0.0:9000')
 * await publisher.publish('hits', new Uint32Array([1, 2, 3]))
 */
export class Publisher
  extends EventEmitter<{ subscribe: FilterEvent; unsubscribe: FilterEvent; rejected: [error: WeftError] }>
  implements AsyncDisposable
{
  /** Where it listens, with the port that was picked. */
  readonly address: Address
  /** The address of each rail. */
  readonly addresses: readonly Address[]
  readonly #owners: PatternOptions['manager']['owners']
  readonly #pacer: Pacer
  readonly #stager: NativeStager
  readonly #dispatcher: Dispatcher
  readonly #listener: PatternListener<PublisherSession>
  readonly #keepAlive: KeepAlive
  /** For each publish that waits for room, the function that fails it. */
  readonly #waiting = new Set<(reason: unknown) => void>()
  #closing: Promise<void> | undefined
  /** Why the close has left a living subscriber without some of its messages. */
  #closeFailure: WeftError | undefined
  #onIdle = nothing

  private constructor({ manager }: PatternOptions, acceptor: Acceptor, slowTimeoutMs: number) {
    super()
    this.addresses = acceptor.addresses
    this.address = acceptor.addresses[0]
    this.#owners = manager.owners.add(this)
    this.#pacer = new Pacer(acceptor.driver)
    this.#keepAlive = new KeepAlive(acceptor.driver)
    this.#stager = new NativeStager(acceptor.driver)
    this.#dispatcher = new Dispatcher(this.address, UNREF_CLOCK, slowTimeoutMs || Infinity, this.#stager)
    this.#listener = new PatternListener(
      acceptor,
      this,
      (link) => new PublisherSession(link, this.#dispatcher, this.#observerOf(link.remoteAddress)),
      this.#stager,
    )
  }

  #observerOf(subscriber: Address): SubscriberObserver {
    return {
      handleFilters: (change, filters) => {
        for (const filter of filters) emitSafely(this, change, structuredClone(filter), subscriber)
      },
      handleLongHold: () => {
        const what = `the subscriber at ${subscriber} has held up the publisher at ${this.address} for ${LONG_HOLD_MS} ms`
        process.emitWarning(`${what}; it is still waited for, so that it loses nothing`, 'WeftWarning')
      },
      handleGivenUp: (error) => {
        if (this.#closing) this.#closeFailure ??= error
      },
    }
  }

  /**
   * By default a 'wait' subscription is waited for as long as its subscriber lives, and one that holds the publisher up
   * for 10,000 ms is named in a process warning.
   *
   * With `slowSubscriberTimeoutMs`, a 'wait' subscription that stands still for that long has messages dropped until it
   * has caught up. Only time in which the subscriber reads nothing and its link moves nothing counts. An outage that the
   * connection can resume from does not count. The default is 0, which means never.
   */
  static async listen(
    address: Rails,
    options?: Shared<ListenOptions> & { slowSubscriberTimeoutMs?: number | undefined },
  ): Promise<Publisher> {
    const checked = patternOptions(options, Pattern.Topics, ['slowSubscriberTimeoutMs'])
    const slowTimeoutMs = optional(checked.options, 'slowSubscriberTimeoutMs', amount) ?? 0
    checked.settings.maxMessageSize = 0
    return new Publisher(checked, await PatternListener.listen(address, checked), slowTimeoutMs)
  }

  /**
   * Copies, waiting for the topic's 'wait' subscriptions to have room. Resolves when `data` may be reused. Calls on one
   * topic keep their order, awaited or not.
   *
   * With `retain`, the topic's last such message also goes to each later subscription, first and once. A subscription that redials
   * gets it again. Past 256 MiB or 65,536 topics of retained messages, this rejects with ENOMEM and publishes nothing.
   */
  publish(topic: Topic, data: Data, options?: Deadline & { retain?: boolean | undefined }): Promise<void> {
    try {
      const deadline = options === undefined ? undefined : deadlineOf(options, 'retain')
      const retains = options !== undefined && optional(optionsOf(options), 'retain', flag) === true
      deadline?.signal?.throwIfAborted()
      const isPublished = retains ? this.#tryPublishBody(topic, data, true) : this.#tryPublish(topic, data)
      if (isPublished) return this.#pacer.pause() ?? RESOLVED
      const published = deferredSend()
      this.#wait(topic, this.#borrow(data), deadline ?? {}, published, retains)
      return published.promise
    } catch (error) {
      return rejectedSend(error)
    }
  }

  /**
   * To all of the topic's subscriptions or, returning false, to none. Throws where `publish` would reject. After 200 ms in
   * one iteration of the event loop it says false once, so that falling back on `await publish` lets the loop run.
   */
  tryPublish(topic: Topic, data: Data): boolean {
    if (!this.#pacer.mustRefuse()) return this.#tryPublish(topic, data)
    // A message that can never be published throws, even when the answer would be false.
    checkTopic(topic)
    this.#borrow(data).release()
    return false
  }

  #tryPublish(topic: Topic, data: Data): boolean {
    const isSmallSent = data instanceof Uint8Array && !this.#closing && this.#dispatcher.tryPublishSmall(topic, data)
    return isSmallSent || this.#tryPublishBody(topic, data, false)
  }

  #tryPublishBody(topic: Topic, data: Data, retains: boolean): boolean {
    const body = this.#borrow(data)
    const isPublished = this.#dispatcher.tryPublish(topic, body, retains)
    body.release()
    return isPublished
  }

  /** Drops a topic's retained message. */
  forget(topic: Topic): void {
    this.#dispatcher.forget(checkTopic(topic))
  }

  /**
   * Views of a Region go uncopied to 'wait' subscriptions on other hosts; the others share one copy. Resolves when `data`
   * may be reused. If `slowSubscriberTimeoutMs` is set, a subscriber that holds that up and stands still for so long is disconnected.
   */
  publishZeroCopy(topic: Topic, data: ArrayBufferView | readonly ArrayBufferView[]): Promise<void> {
    try {
      const [parts, released] = [viewsOf(data), deferredSend()]
      const body = this.#checked(new Body(parts, [], parts, () => this.#resolveInTurn(released)))
      const isPublished = this.#dispatcher.tryPublish(topic, body)
      if (isPublished) body.release()
      else this.#wait(topic, body, {}, { resolve: nothing, reject: released.reject }, false)
      return released.promise
    } catch (error) {
      return rejectedSend(error)
    }
  }

  #borrow(data: Data): Body {
    const bytes = data instanceof Uint8Array ? data : dataOf(data)
    return this.#checked(Body.borrowing(Array.isArray(bytes) ? bytes : [bytes], this.#stager))
  }

  #checked(body: Body): Body {
    if (this.#closing) throw errorAt(this.address, 'ERR_CLOSED', 'the publisher is closed')
    if (body.length > MAX_PAYLOAD_BYTES)
      throw errorAt(this.address, 'EMSGSIZE', `a message may have 2 GiB, not ${body.length} bytes`)
    return body
  }

  #resolveInTurn({ resolve }: Deferred<void>): void {
    void (this.#pacer.pause() ?? RESOLVED).then(resolve)
  }

  /** It releases the body. */
  #wait(
    topic: Topic,
    body: Body,
    deadline: Deadline,
    outcome: Omit<Deferred<void>, 'promise'>,
    retains: boolean,
  ): void {
    const { resolve, reject } = outcome
    if (deadline.timeoutMs === 0) throw timedOut(this.address, 'publish', 0)
    const leave = () => {
      stopWatching()
      body.release()
      this.#waiting.delete(fail)
      this.#keepAlive.set(this.#waiting.size > 0)
      if (this.#waiting.size === 0) this.#onIdle()
    }
    const fail = (reason: unknown) => {
      reject(reason)
      withdraw()
      leave()
    }
    const done = (error: Error | undefined) => {
      if (error) reject(error)
      else resolve()
      leave()
    }
    const withdraw = this.#dispatcher.wait(topic, body, done, retains)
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
   * Delivers what was published, then closes. With `end`, the feed is over: subscriptions end, and nobody redials. If it
   * resolves, every subscriber that lives has been sent each of its messages, or a gap in that message's place.
   *
   * It waits for a 'wait' subscription as a publish does. A subscriber with no such subscription is given up after
   * 10,000 ms in which nothing moves, and then the close rejects once the others are done. At a deadline, it gives up on
   * everything and rejects.
   */
  async close(options?: Deadline & { end?: boolean | undefined }): Promise<void> {
    const deadline = deadlineOf(options, 'end')
    const isFeedOver = optional(optionsOf(options), 'end', flag) ?? false
    this.#closing ??= this.#listener.close(() => {
      this.#onIdle = () => queueMicrotask(() => this.#finishSessions(isFeedOver))
      if (this.#waiting.size === 0) this.#finishSessions(isFeedOver)
    })
    const giveUp = (cause: unknown) => {
      const reason = errorAt(this.address, 'ERR_CLOSED', 'the publisher was closed before it had delivered', { cause })
      this.#closeFailure ??= reason
      this.#onIdle = nothing
      // The newest first, so that none takes the place of one that has failed.
      for (const fail of [...this.#waiting].reverse()) fail(reason)
      this.#listener.destroySessions(reason)
    }
    const late = await closeBy(this.#closing, deadline, this.address, giveUp, Infinity)
    this.#stager.free()
    for (const { topic } of this.#dispatcher.retained.all()) this.#dispatcher.forget(topic)
    this.#owners.delete(this)
    if (late) throw late.reason
    if (this.#closeFailure) throw this.#closeFailure
  }

  #finishSessions(isFeedOver: boolean): void {
    for (const session of this.#listener.sessions.keys()) session.finish(isFeedOver)
  }

  /** Renews certificates, for connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void {
    this.#listener.acceptor.setSecureContext(tls)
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
