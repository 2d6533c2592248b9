#pragma once

#include <mutex>
#include <torch/csrc/distributed/c10d/Store.hpp>

#include "base/connection.h"
#include "base/network.h"
#include "core/comm/store/protocol.h"

namespace muster::core::store {

/// For a store that is reached but says nothing.
[[noreturn]] void fail_unanswered(Seconds timeout);

/// A connection to a `Server`, for any thread. It throws a `c10::Error` if the server has gone, and
/// a `muster::Error` if that has another secret, or has said nothing for `timeout`.
class Client final : public c10d::Store {
 public:
  Client(const Address& address, Secret secret, Seconds timeout);

  /// The value, if it is there now.
  std::optional<Bytes> find(const std::string& key);

  using Store::compareSet;
  using Store::set;
  c10::intrusive_ptr<Store> clone() override;
  void set(const std::string& key, const Bytes& value) override;
  void append(const std::string& key, const Bytes& value) override;
  Bytes compareSet(const std::string& key, const Bytes& expected, const Bytes& value) override;
  Bytes get(const std::string& key) override;
  std::int64_t add(const std::string& key, std::int64_t value) override;
  bool deleteKey(const std::string& key) override;
  bool check(const std::vector<std::string>& keys) override;
  std::int64_t getNumKeys() override;
  void wait(const std::vector<std::string>& keys) override;
  void wait(const std::vector<std::string>& keys,
            const std::chrono::milliseconds& timeout) override;

 private:
  Connection connect() const;
  [[noreturn]] void fail_refused(const Connection& connection) const;
  void tell(const Request& request);
  std::string ask(const Request& request);

  Address address_;
  Secret secret_;
  Seconds deadline_;
  std::mutex mutex_;
  Connection connection_;
  /// A late reply would be taken for that to the next request.
  bool has_timed_out_ = false;
};

}  // namespace muster::core::store
