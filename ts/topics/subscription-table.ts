// A subscriber's subscriptions, which outlive its connections.

import type { Link } from '../channels/link'
import { nothing } from '../common/deadline'
import { rangeError } from '../common/errors'
import { SubscriberSession } from './subscriber-session'
import type { SubscriptionQueue } from './subscription-queue'
import { MAX_FILTERS, MAX_SUBSCRIPTIONS } from './wire'

/** Hears what becomes of one connection. */
export interface FeedObserver {
  handleReady(): void
  handleClosed(error: Error | undefined, isFeedOver: boolean): void
}

interface Entry {
  state: 'subscribing' | 'subscribed' | 'leaving'
  /** Called when it has subscribed, or left; or with false, when it never will subscribe. */
  done(isDone: boolean): void
}

export class SubscriptionTable {
  readonly #entries = new Map<SubscriptionQueue, Entry>()
  #filterCount = 0
  /** While it is ready. */
  #session: SubscriberSession | undefined

  addSession(link: Link, maxBytes: number, observer: FeedObserver): SubscriberSession {
    const session = new SubscriberSession(link, maxBytes, {
      handleReady: () => {
        this.#session = session
        for (const queue of this.#entries.keys()) session.subscribe(queue)
        observer.handleReady()
      },
      handleSubscribed: (queue) => this.#handleSubscribed(queue),
      handleUnsubscribed: (queue) => this.#forget(queue),
      handleClosed: (error, isFeedOver) => {
        const wasReady = this.#session === session
        this.#session = undefined
        if (wasReady) this.#handleLoss(isFeedOver && !error)
        if (isFeedOver) this.#endAll((queue) => queue.end())
        observer.handleClosed(error, isFeedOver)
      },
    })
    return session
  }

  add(queue: SubscriptionQueue, done: (isSubscribed: boolean) => void): void {
    if (this.#entries.size >= MAX_SUBSCRIPTIONS)
      throw rangeError(`a subscriber may have ${MAX_SUBSCRIPTIONS} subscriptions`)
    if (this.#filterCount + queue.terms.filters.length > MAX_FILTERS)
      throw rangeError(`a subscriber may have ${MAX_FILTERS} topics and prefixes in all`)
    this.#entries.set(queue, { state: 'subscribing', done })
    this.#filterCount += queue.terms.filters.length
    this.#session?.subscribe(queue)
  }

  /** Call it once for a queue. */
  remove(queue: SubscriptionQueue, done: () => void = nothing): void {
    const isListed = this.#entries.has(queue)
    queue.close()
    if (isListed) this.#entries.set(queue, { state: 'leaving', done })
    if (!isListed) done()
    else if (this.#session) this.#session.unsubscribe(queue)
    else this.#forget(queue)
  }

  /** Drops what is unread. The connection is to be closed next. */
  close(): void {
    for (const [queue, { state }] of this.#entries) if (state !== 'leaving') this.#session?.unsubscribe(queue)
    this.#endAll((queue) => queue.close())
  }

  #handleSubscribed(queue: SubscriptionQueue): void {
    const entry = this.#entries.get(queue)
    if (entry?.state !== 'subscribing') return
    entry.state = 'subscribed'
    entry.done(true)
  }

  #forget(queue: SubscriptionQueue): void {
    const entry = this.#entries.get(queue)
    if (!entry) return
    this.#entries.delete(queue)
    this.#filterCount -= queue.terms.filters.length
    if (entry.state !== 'subscribed') entry.done(entry.state === 'leaving')
  }

  #handleLoss(isComplete: boolean): void {
    for (const [queue, { state }] of this.#entries) {
      if (state === 'leaving') this.#forget(queue)
      else if (state === 'subscribed' && !isComplete) queue.handleGap({ cause: 'disconnected' })
    }
  }

  #endAll(end: (queue: SubscriptionQueue) => void): void {
    for (const queue of this.#entries.keys()) {
      end(queue)
      this.#forget(queue)
    }
  }
}
