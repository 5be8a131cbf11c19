// Finds the subscriptions that a topic reaches, and numbers the topics that are in use.
import type { Topic, TopicFilter } from './types'
import { checkTopic, MAX_TOPIC_IDS } from './wire'

export interface Route<Subscription> {
  readonly topic: Topic
  /** What stands for the topic on the wire, until the ids run out and a new epoch begins. */
  readonly id: number
  readonly epoch: number
  /** Undefined until they have been worked out, and again when they may have changed. */
  subscriptions: readonly Subscription[] | undefined
}

export class Routes<Subscription> {
  readonly #byTopic = new Map<Topic, Set<Subscription>>()
  /** By length first, so that a topic is looked up once for each length in use. */
  readonly #byPrefix = new Map<number, Map<string, Set<Subscription>>>()
  readonly #cache = new Map<Topic, Route<Subscription>>()
  /** The routes whose subscriptions are worked out. */
  readonly #resolved = new Set<Route<Subscription>>()
  #epoch = 0

  add(subscription: Subscription, filters: readonly TopicFilter[]): void {
    for (const filter of filters) {
      if (typeof filter === 'object') {
        const ofLength = this.#byPrefix.get(filter.prefix.length) ?? new Map()
        this.#byPrefix.set(filter.prefix.length, ofLength)
        addTo(ofLength, filter.prefix, subscription)
      } else {
        addTo(this.#byTopic, filter, subscription)
      }
    }
    this.#invalidate(filters)
  }

  remove(subscription: Subscription, filters: readonly TopicFilter[]): void {
    for (const filter of filters) {
      if (typeof filter === 'object') {
        const ofLength = this.#byPrefix.get(filter.prefix.length)
        if (ofLength) removeFrom(ofLength, filter.prefix, subscription)
        if (ofLength?.size === 0) this.#byPrefix.delete(filter.prefix.length)
      } else {
        removeFrom(this.#byTopic, filter, subscription)
      }
    }
    this.#invalidate(filters)
  }

  /** Any topic may have a prefix, so each route is worked out anew when it is next used. */
  #invalidate(filters: readonly TopicFilter[]): void {
    for (const filter of filters) {
      const routes = typeof filter === 'object' ? this.#resolved : [this.#cache.get(filter)]
      for (const route of routes) if (route) this.#forget(route)
    }
  }

  /** Throws if it is no topic. The route holds until the next call. */
  find(topic: Topic): Route<Subscription> {
    return this.#cache.get(topic) ?? this.#number(checkTopic(topic))
  }

  #number(topic: Topic): Route<Subscription> {
    if (this.#cache.size === MAX_TOPIC_IDS) {
      this.#cache.clear()
      this.#resolved.clear()
      this.#epoch++
    }
    const route = { topic, id: this.#cache.size, epoch: this.#epoch, subscriptions: undefined }
    this.#cache.set(topic, route)
    return route
  }

  subscriptionsOf(route: Route<Subscription>): readonly Subscription[] {
    return route.subscriptions ?? this.#resolve(route)
  }

  #resolve(route: Route<Subscription>): readonly Subscription[] {
    route.subscriptions = this.matching(route.topic)
    this.#resolved.add(route)
    return route.subscriptions
  }

  /** Works the topic's subscriptions out anew. */
  matching(topic: Topic): Subscription[] {
    const matches = new Set(this.#byTopic.get(topic))
    for (const [length, ofLength] of this.#byPrefix) {
      if (typeof topic !== 'string') break
      for (const subscription of ofLength.get(topic.slice(0, length)) ?? []) matches.add(subscription)
    }
    return Array.from(matches)
  }

  #forget(route: Route<Subscription>): void {
    route.subscriptions = undefined
    this.#resolved.delete(route)
  }
}

function addTo<Key, Value>(sets: Map<Key, Set<Value>>, key: Key, value: Value): void {
  sets.set(key, (sets.get(key) ?? new Set<Value>()).add(value))
}

function removeFrom<Key, Value>(sets: Map<Key, Set<Value>>, key: Key, value: Value): void {
  const set = sets.get(key)
  set?.delete(value)
  if (set?.size === 0) sets.delete(key)
}
