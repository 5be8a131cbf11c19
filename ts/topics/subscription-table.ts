// A subscriber's subscriptions, which outlive its connections and cover all of its publishers.

import type { Link } from '../channels/link'
import { nothing } from '../common/deadline'
import { rangeError } from '../common/errors'
import { SubscriberSession } from './subscriber-session'
import type { SubscriptionQueue } from './subscription-queue'
import { MAX_FILTERS, MAX_SUBSCRIPTIONS } from './wire'

/** Hears what becomes of one connection. */
export interface FeedObserver {
  handleReady(): void
  /** The connection brings nothing more. This comes once, even if it never was ready. */
  handleRetired(error: Error | undefined, hasFeedEnded: boolean): void
}

interface Entry {
  state: 'subscribing' | 'subscribed' | 'leaving'
  /** The connections whose publishers have yet to confirm the state, and the promise that `add` was given. */
  readonly awaited: Set<object>
  /** Whether any publisher has confirmed the subscription. */
  isCovered: boolean
  /** Called when it has subscribed, or left; or with false, when it never will subscribe. */
  done(isDone: boolean): void
}

export class SubscriptionTable {
  /** Those that are ready, and have not retired. */
  readonly sessions = new Set<SubscriberSession>()
  readonly #entries = new Map<SubscriptionQueue, Entry>()
  #filterCount = 0

  /** `source` stands for the publisher, and is one object for all connections to that publisher. */
  addSession(link: Link, source: object, maxBytes: number, observer: FeedObserver): SubscriberSession {
    const session = new SubscriberSession(link, source, maxBytes, {
      handleReady: () => {
        this.sessions.add(session)
        for (const [queue, entry] of this.#entries) {
          if (entry.state === 'subscribing') entry.awaited.add(session)
          if (entry.state !== 'leaving') session.subscribe(queue)
        }
        observer.handleReady()
      },
      handleConfirmed: (queue, state) => this.#handleAnswer(queue, session, state),
      handleRetired: (error, hasFeedEnded) => {
        this.sessions.delete(session)
        for (const queue of this.#entries.keys()) this.#handleAnswer(queue, session)
        observer.handleRetired(error, hasFeedEnded)
      },
    })
    return session
  }

  /** `done` also waits for `morePublishers`, and for the publishers that connect meanwhile. */
  add(queue: SubscriptionQueue, done: (isSubscribed: boolean) => void, morePublishers?: Promise<void>): void {
    if (this.#entries.size >= MAX_SUBSCRIPTIONS)
      throw rangeError(`a subscriber may have ${MAX_SUBSCRIPTIONS} subscriptions`)
    if (this.#filterCount + queue.terms.filters.length > MAX_FILTERS)
      throw rangeError(`a subscriber may have ${MAX_FILTERS} topics and prefixes in all`)
    const awaited = new Set<object>(this.sessions)
    if (morePublishers) awaited.add(morePublishers)
    void morePublishers?.then(() => this.#handleAnswer(queue, morePublishers))
    this.#entries.set(queue, { state: 'subscribing', awaited, isCovered: false, done })
    this.#filterCount += queue.terms.filters.length
    for (const session of this.sessions) session.subscribe(queue)
  }

  /** Call it once for a queue. */
  remove(queue: SubscriptionQueue, done: () => void = nothing): void {
    queue.close()
    if (!this.#entries.has(queue)) {
      done()
      return
    }
    this.#entries.set(queue, { state: 'leaving', awaited: new Set(this.sessions), isCovered: false, done })
    for (const session of this.sessions) session.unsubscribe(queue)
    if (this.sessions.size === 0) this.#forget(queue)
  }

  /** No more will come. What is unread can still be read. */
  end(): void {
    this.#endAll(true)
  }

  /** Drops what is unread. The connections are to be closed next. */
  close(): void {
    for (const session of this.sessions) session.unsubscribeAll()
    this.#endAll(false)
  }

  /** A publisher has confirmed a state. With no state given, `awaited` has ended. */
  #handleAnswer(queue: SubscriptionQueue, awaited: object, state?: Entry['state']): void {
    const entry = this.#entries.get(queue)
    if (!entry || (state && state !== entry.state)) return
    entry.awaited.delete(awaited)
    entry.isCovered ||= state === 'subscribing'
    if (entry.awaited.size > 0) return
    if (entry.state === 'leaving') this.#forget(queue)
    if (entry.state !== 'subscribing' || !entry.isCovered) return
    entry.state = 'subscribed'
    entry.done(true)
  }

  #forget(queue: SubscriptionQueue, isReadable = false): void {
    const entry = this.#entries.get(queue)
    if (!entry) return
    this.#entries.delete(queue)
    this.#filterCount -= queue.terms.filters.length
    if (entry.state !== 'subscribed') entry.done(entry.state === 'leaving' || (entry.isCovered && isReadable))
  }

  #endAll(isReadable: boolean): void {
    for (const queue of this.#entries.keys()) {
      if (isReadable) queue.end()
      else queue.close()
      this.#forget(queue, isReadable)
    }
  }
}
