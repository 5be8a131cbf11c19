import { EventEmitter } from 'node:events'
import { addressesOf, deadlineOf, integer, optional, optionsOf, wrongType } from '../common/checks'
import { nothing, watchDeadline } from '../common/deadline'
import { emitSafely } from '../common/emitters'
import { errorAt, rangeError } from '../common/errors'
import type { Address, ConnectOptions, Deadline } from '../common/types'
import type { Driver } from '../runtime/driver'
import type { QueueTerms } from '../topics/subscription-queue'
import { SubscriptionTable } from '../topics/subscription-table'
import type { TopicFilter } from '../topics/types'
import { checkFilter, encodeFilter, MAX_FILTER_BYTES, MAX_WINDOW, SLOW_POLICIES, type SlowPolicy } from '../topics/wire'
import { closeBy } from './closing'
import { Pattern, type PatternOptions, patternOptions, type Rails, type Shared } from './options'
import { PatternDialler } from './pattern-dialler'
import { Subscription } from './subscription'

const DEFAULT_QUEUE_BYTES = 4 << 20
const DEFAULT_SUBSCRIBE_MS = 10_000

/** Settings for one subscription. The deadline is for subscribing alone, and is 10,000 ms by default. */
export interface SubscribeOptions extends Deadline {
  /**
   * How much may be unread, up to 1 GiB. A message counts for at least 64 bytes, and one larger message is let in when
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
 * Redials a lost, closed or restarted publisher until `close`, and subscribes again.
 *
 * @example
 * const subscriber = await Subscriber.connect('127.0.0.1:9000')
 * for await (const { topic, data } of await subscriber.subscribe({ prefix: 'hits' })) console.log(topic, data.length)
 */
export class Subscriber extends EventEmitter<{ connect: []; disconnect: [] }> implements AsyncDisposable {
  readonly #owners: PatternOptions['manager']['owners']
  readonly #driver: Driver
  readonly #table = new SubscriptionTable()
  readonly #dialler: PatternDialler
  #publisher!: Address
  #subscribing = 0
  #closing: Promise<void> | undefined

  private constructor(publisher: unknown, options: PatternOptions) {
    super()
    this.#owners = options.manager.owners
    this.#driver = options.manager.driver
    this.#dialler = new PatternDialler([addressesOf(publisher, options)], options, {
      startSession: (link, observer) => {
        const handleClosed = (error: Error | undefined, isFeedOver: boolean) => {
          observer.handleRetired(error)
          if (isFeedOver) this.#handleFeedOver()
        }
        return this.#table.addSession(link, options.maxBytes, { ...observer, handleClosed }).multiplexer
      },
      announce: (event) => emitSafely(this, event),
    })
  }

  /** Resolves once it is connected. The 'connect' event is for later connections. */
  static async connect(publisher: Rails, options?: Shared<ConnectOptions>): Promise<Subscriber> {
    const subscriber = new Subscriber(publisher, patternOptions(options, Pattern.Topics))
    subscriber.#publisher = await subscriber.#dialler.connect()
    if (!subscriber.#closing) subscriber.#owners.add(subscriber)
    return subscriber
  }

  /** Resolves once the publisher has it, so that it covers everything published after that. */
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
        table.add(queue, (isSubscribed) => (isSubscribed ? resolve() : reject(closed())))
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

  #handleFeedOver(): void {
    this.#closing ??= this.#dialler.stop()
    this.#owners.delete(this)
  }

  /** Closes its subscriptions, and then its connection. At the deadline, by default 10,000 ms, it drops that and resolves. */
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
