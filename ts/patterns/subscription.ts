import { EventEmitter } from 'node:events'
import { deadlineOf } from '../common/checks'
import { UNREF_CLOCK } from '../common/clock'
import { timedOut, watchDeadline } from '../common/deadline'
import { afterAdding, afterRemoving, emitSafely } from '../common/emitters'
import { errorAt, throwLater } from '../common/errors'
import type { Address, Deadline } from '../common/types'
import type { Driver } from '../runtime/driver'
import { Pacer } from '../runtime/pacer'
import type { QueueTerms } from '../topics/inflow'
import { type QueueConsumer, type Reader, SubscriptionQueue } from '../topics/subscription-queue'
import type { SubscriptionTable } from '../topics/subscription-table'
import type { Gap, Publication, Topic } from '../topics/types'

const DONE: IteratorReturnResult<undefined> = { value: undefined, done: true }

/** @internal */
export interface SubscriptionHost {
  readonly driver: Driver
  readonly table: SubscriptionTable
  /** The publisher that was connected first, which errors name. */
  readonly publisher: Address
}

/**
 * Each matching message once, in the order in which its publisher took them. Publishers take turns. Each message goes to the oldest `receive` call or
 * iterator, else to the 'message' listeners, else it waits. Nothing is missed without a 'gap' event at that place in the
 * order, even if no message follows. On a 'wait' subscription, a gap with no 'gap' listener also becomes a process warning.
 */
export class Subscription
  extends EventEmitter<{ message: [data: Buffer, topic: Topic, publisher: Address]; gap: [gap: Gap]; close: [] }>
  implements AsyncIterable<Publication>, AsyncDisposable
{
  readonly #host: SubscriptionHost
  readonly #queue: SubscriptionQueue
  readonly #consumer: QueueConsumer & { isFlowing: boolean }
  /** Open iterators. They count as readers between their steps too. */
  #iterators = 0
  #isPaused = false
  #willDispatch = false
  #closing: Promise<void> | undefined

  private constructor(host: SubscriptionHost, terms: QueueTerms) {
    super()
    const pacer = new Pacer(host.driver)
    this.#host = host
    this.#consumer = {
      isFlowing: false,
      handleMessage: (data, topic, publisher) => {
        try {
          this.emit('message', data, topic, publisher)
        } catch (error) {
          throwLater(error)
        }
      },
      handleGap: (gap) => this.#handleGap(gap),
      handleEnd: () => emitSafely(this, 'close'),
      isOverdue: () => pacer.isOverdue(),
      dispatchSoon: () => this.#dispatchSoon(),
    }
    this.#queue = new SubscriptionQueue(terms, this.#consumer, UNREF_CLOCK)
  }

  /** @internal */
  static open(host: SubscriptionHost, terms: QueueTerms): [Subscription, SubscriptionQueue] {
    const subscription = new Subscription(host, terms)
    return [subscription, subscription.#queue]
  }

  static {
    afterAdding(Subscription.prototype, 'message', (subscription) => subscription.#updateFlow())
    afterRemoving(Subscription.prototype, 'message', (subscription) => subscription.#updateFlow())
  }

  /** Listeners are never called from inside the call that adds or resumes them. */
  #updateFlow(): void {
    this.#consumer.isFlowing = !this.#isPaused && this.#iterators === 0 && this.listenerCount('message') > 0
    if (this.#consumer.isFlowing) this.#dispatchSoon()
  }

  #dispatchSoon(): void {
    if (this.#willDispatch) return
    this.#willDispatch = true
    this.#host.driver.soon(() => {
      this.#willDispatch = false
      this.#queue.dispatch()
    })
  }

  #handleGap(gap: Gap): void {
    if (this.#queue.terms.policy === 'wait' && this.listenerCount('gap') === 0) {
      const what = {
        slow: `has missed ${gap.count} messages`,
        'too-large': `has missed ${gap.count} messages that are larger than its maxMessageSize`,
        disconnected: 'has lost its publisher, and may miss messages',
      }[gap.cause]
      process.emitWarning(`a subscription to ${gap.publisher} ${what}; listen for 'gap'`, 'WeftWarning')
    }
    emitSafely(this, 'gap', gap)
  }

  /** The next message. Once the subscription has ended and none waits, it rejects with ERR_CLOSED. */
  receive(options?: Deadline): Promise<Publication> {
    const { publisher } = this.#host
    return new Promise((resolve, reject) => {
      const deadline = deadlineOf(options)
      deadline.signal?.throwIfAborted()
      let stopWatching: (() => void) | undefined
      const take: Reader = (publication) => {
        stopWatching?.()
        if (publication) resolve(publication)
        else reject(errorAt(publisher, 'ERR_CLOSED', 'the subscription has ended'))
      }
      const withdraw = this.#queue.read(take, deadline.timeoutMs === 0)
      if (!withdraw) return
      const expire = (reason: unknown) => {
        withdraw()
        reject(reason)
      }
      if (deadline.timeoutMs === 0) expire(timedOut(publisher, 'receive', 0))
      else stopWatching = watchDeadline(deadline, publisher, 'receive', expire)
    })
  }

  /** Stops 'message' events at once. */
  pause(): this {
    this.#isPaused = true
    this.#updateFlow()
    return this
  }

  /** Lets 'message' events flow again. */
  resume(): this {
    this.#isPaused = false
    this.#updateFlow()
    return this
  }

  /** Unsubscribes and drops what is unread. Iteration ends. Resolves once every connected publisher knows. */
  close(): Promise<void> {
    this.#closing ??= new Promise((resolve) => this.#host.table.remove(this.#queue, resolve))
    return this.#closing
  }

  /** Ends when the subscription does. `break` leaves it open. */
  [Symbol.asyncIterator](): AsyncIterableIterator<Publication> {
    /** For each step that waits, the function that ends it. */
    const pending = new Set<() => void>()
    let state: 'new' | 'open' | 'done' = 'new'
    const setState = (next: typeof state) => {
      this.#iterators += Number(next === 'open') - Number(state === 'open')
      state = next
      this.#updateFlow()
    }
    const step = (resolve: (result: IteratorResult<Publication>) => void) => {
      let end: (() => void) | undefined
      const withdraw = this.#queue.read((value) => {
        if (end) pending.delete(end)
        resolve(value ? { value, done: false } : DONE)
      })
      if (!withdraw) return
      end = () => {
        withdraw()
        resolve(DONE)
      }
      pending.add(end)
    }
    return {
      next() {
        if (state === 'new') setState('open')
        return state === 'done' ? Promise.resolve(DONE) : new Promise(step)
      },
      async return() {
        for (const end of pending) end()
        setState('done')
        return DONE
      },
      [Symbol.asyncIterator]() {
        return this
      },
    }
  }

  /** `close()`. */
  [Symbol.asyncDispose](): Promise<void> {
    return this.close()
  }
}
