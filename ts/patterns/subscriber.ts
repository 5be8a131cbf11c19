import { EventEmitter } from 'node:events'
import { deadlineOf, integer, optional, optionsOf, wrongType } from '../common/checks'
import { nothing, watchDeadline } from '../common/deadline'
import { emitIfHeard, emitSafely } from '../common/emitters'
import { errorAt, rangeError, type WeftError } from '../common/errors'
import type { Address, ConnectOptions, Deadline, SecureContext } from '../common/types'
import type { Driver } from '../runtime/driver'
import type { QueueTerms } from '../topics/inflow'
import type { RetainedTopic } from '../topics/subscriber-session'
import { SubscriptionTable } from '../topics/subscription-table'
import type { TopicFilter } from '../topics/types'
import { checkFilter, encodeFilter, MAX_FILTER_BYTES, MAX_WINDOW, SLOW_POLICIES, type SlowPolicy } from '../topics/wire'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { FIRST_DIALS_MS, PatternDialler } from './pattern-dialler'
import { Subscription } from './subscription'

const DEFAULT_QUEUE_BYTES = 4 << 20
const DEFAULT_SUBSCRIBE_MS = 10_000

/** Settings for one subscription. The deadline is for subscribing alone, and is 10,000 ms by default. */
export interface SubscribeOptions extends Deadline {
  /**
   * How much of each publisher's messages may be unread, up to 1 GiB. A message counts for at least 64 bytes, and one larger message is let in when
   * nothing else waits. Default 4 MiB.
   */
  queueBytes?: number | undefined
  /**
   * What happens to a reader that cannot keep up. A slow subscription holds up no other topic, and only 'wait' holds up
   * the publisher.
   * - 'wait' (the default) loses nothing: when the queue is full, its topics are slowed at the publisher.
   * - 'drop' drops messages when the queue is full. Each topic gets its turn.
   * - 'latest' skips to the newest message of each topic once the reader is 100 ms behind, or the link is a queue behind.
   *   The newest messages are kept beside the queue, up to 2 GiB.
   */
  whenSlow?: 'wait' | 'drop' | 'latest' | undefined
}

function termsOf(topics: unknown, options: Record<string, unknown>): QueueTerms {
  const filters = Array.from(Array.isArray(topics) ? topics : [topics], checkFilter)
  const window = optional(options, 'queueBytes', integer) ?? DEFAULT_QUEUE_BYTES
  const policy = (options.whenSlow ?? 'wait') as SlowPolicy
  if (filters.length === 0) throw rangeError("topics must name at least one; { prefix: '' } is every named topic")
  if (window < 1 || window > MAX_WINDOW) throw rangeError(`queueBytes must be from 1 to ${MAX_WINDOW}, not ${window}`)
  if (!SLOW_POLICIES.includes(policy)) throw wrongType('whenSlow', "'wait', 'drop' or 'latest'", policy)
  // Each filter counts once, in the limits and in the publisher's events.
  const keyOf = (filter: TopicFilter) => `${typeof filter} ${typeof filter === 'object' ? filter.prefix : filter}`
  const distinct = [...new Map(filters.map((filter) => [keyOf(filter), filter])).values()]
  const bytes = distinct.reduce<number>((sum, filter) => sum + encodeFilter(filter).length, 0)
  if (bytes > MAX_FILTER_BYTES) throw rangeError(`topics may have ${MAX_FILTER_BYTES} bytes in all, not ${bytes}`)
  return { filters: distinct, policy, window }
}

/**
 * Every subscription covers all of its publishers. It redials a lost, closed or restarted publisher until `close`, and subscribes
 * again. The feed is over when every publisher has ended it.
 *
 * 'dialError' tells of a redial or lookup that failed for another reason than the last. With no listener, a refusal such as
 * ERR_AUTH is a process warning.
 *
 * @example
 * const subscriber = await Subscriber.connect('127.0.0.1:9000')
 * for await (const { topic, data } of await subscriber.subscribe({ prefix: 'hits' })) console.log(topic, data.length)
 */
export class Subscriber
  extends EventEmitter<{
    connect: [publisher: Address]
    disconnect: [publisher: Address]
    dialError: [error: WeftError]
  }>
  implements AsyncDisposable
{
  readonly #owners: PatternOptions['manager']['owners']
  readonly #driver: Driver
  readonly #table = new SubscriptionTable()
  readonly #dialler: PatternDialler
  #publisher!: Address
  #subscribing = 0
  #hasAnyEnded = false
  #closing: Promise<void> | undefined

  private constructor(to: unknown, options: PatternOptions) {
    super()
    this.#owners = options.manager.owners
    this.#driver = options.manager.driver
    this.#dialler = new PatternDialler(to, options, {
      listName: 'publishers',
      startSession: (link, peer, observer) => {
        const handleRetired = (error: Error | undefined, hasFeedEnded: boolean) => {
          peer.hasEnded = hasFeedEnded
          this.#hasAnyEnded ||= hasFeedEnded
          observer.handleRetired(error)
          this.#endIfFeedIsOver()
        }
        return this.#table.addSession(link, peer, options.maxBytes, { ...observer, handleRetired })
      },
      announce: (event, publisher) => emitSafely(this, event, publisher),
      announceDialError: (error) => emitIfHeard(this, 'dialError', error),
      handlePeersChanged: () => this.#endIfFeedIsOver(),
    })
  }

  /**
   * Resolves once one publisher is connected. The 'connect' event is for later connections.
   *
   * In `{ publishers }`, a host name stands for every address that it has. It is looked up again every 5 s, and after a failure. A
   * failed lookup keeps the publishers that are known. Two addresses of one publisher count once.
   */
  static async connect(
    to: Rails | { publishers: readonly Rails[] },
    options?: Shared<ConnectOptions>,
  ): Promise<Subscriber> {
    const subscriber = new Subscriber(to, patternOptions(options, Pattern.Topics))
    subscriber.#publisher = await subscriber.#dialler.connect()
    if (!subscriber.#closing) subscriber.#owners.add(subscriber)
    return subscriber
  }

  /**
   * Resolves once every connected publisher has it, so that it covers everything that they publish after that. Publishers that are
   * being dialled for the first time get a quarter of a second to join in. One that connects later is covered from then on.
   */
  async subscribe(topics: TopicFilter | readonly TopicFilter[], options?: SubscribeOptions): Promise<Subscription> {
    const deadline = deadlineOf(options, 'queueBytes', 'whenSlow')
    const [table, publisher] = [this.#table, this.#publisher]
    const closed = () => errorAt(publisher, 'ERR_CLOSED', 'the subscriber is closed, or its feed is over')
    const host = { driver: this.#driver, table, publisher }
    const [subscription, queue] = Subscription.open(host, termsOf(topics, optionsOf(options)))
    deadline.signal?.throwIfAborted()
    if (this.#closing) throw closed()
    let stopWatching = nothing
    this.#countSubscribing(1)
    try {
      await new Promise<void>((resolve, reject) => {
        const newPeersTried = (deadline.timeoutMs ?? Infinity) > 2 * FIRST_DIALS_MS && this.#dialler.newPeersTried
        table.add(queue, (isSubscribed) => (isSubscribed ? resolve() : reject(closed())), newPeersTried || undefined)
        const expire = (reason: unknown) => {
          reject(reason)
          void subscription.close()
        }
        stopWatching = watchDeadline(deadline, publisher, 'subscribe', expire, DEFAULT_SUBSCRIBE_MS)
      })
      return subscription
    } finally {
      stopWatching()
      this.#countSubscribing(-1)
    }
  }

  #countSubscribing(change: number): void {
    this.#subscribing += change
    this.#dialler.setBusy(this.#subscribing > 0)
  }

  /**
   * Dials the new ones, and subscribes to them. One that is left out is closed, and its messages that have arrived can still be
   * read. A host name stands for every address that it has.
   */
  setPublishers(publishers: readonly Rails[]): void {
    this.#dialler.setPeers(publishers)
  }

  #endIfFeedIsOver(): void {
    const isOver = this.#hasAnyEnded && this.#table.sessions.size === 0 && this.#dialler.peers.haveAllEnded
    if (!isOver || this.#closing) return
    this.#closing = this.#dialler.stop()
    this.#table.end()
    this.#owners.delete(this)
  }

  /**
   * The retained topics of a connected publisher, for `weftnet info`.
   * @internal
   */
  static retainedAt(subscriber: Subscriber): Promise<RetainedTopic[]> {
    const [session] = subscriber.#table.sessions
    return (
      session?.listRetained() ??
      Promise.reject(errorAt(subscriber.#publisher, 'ERR_CLOSED', 'the publisher has closed'))
    )
  }

  /** Renews certificates, for connections from now on. Open ones go on. A part that cannot be used throws, and changes nothing. */
  setSecureContext(tls: SecureContext): void {
    this.#dialler.setSecureContext(tls)
  }

  /** Closes its subscriptions, and then its connections. At the deadline, by default 10,000 ms, it drops those and resolves. */
  async close(options?: Deadline): Promise<void> {
    const deadline = deadlineOf(options)
    this.#closing ??= this.#dialler.stop()
    this.#table.close()
    this.#dialler.finish()
    await closeBy(this.#closing, deadline, this.#publisher, (cause) =>
      this.#dialler.destroy(errorAt(this.#publisher, 'ERR_CLOSED', 'the subscriber is closed', { cause })),
    )
    this.#owners.delete(this)
  }

  /** Lets the subscriber keep the process alive until it closes or its feed is over, as it does by default. */
  ref(): this {
    this.#dialler.setRef(true)
    return this
  }

  /** Lets the process exit while it is connected or redialling. */
  unref(): this {
    this.#dialler.setRef(false)
    return this
  }

  /** `close()`, without throwing. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close().catch(nothing)
  }
}
